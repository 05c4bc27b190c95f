package ampparity.training;

import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.regex.Pattern;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;

/** Writes models of version 2 by hand. In their JSON, $3 is a value, and @3 is a weight. */
final class HandMade {
  static final String LIBTORCH = Libtorch.version();

  /** The one input, x, is a float32 matrix. */
  static final String CALL =
      "training: true, gradients: true, precision: fp32,"
          + " inputs: [{name: x, dtype: float32, rank: 2}]";

  private static final Pattern VALUE = Pattern.compile("\\$(\\d+)");
  private static final Pattern WEIGHT = Pattern.compile("@(\\d+)");

  private HandMade() {}

  static Map<String, Tensor> weights() {
    return Map.of("layer.weight", torch.eye(3), "layer.count", torch.zeros(1L));
  }

  /** The members replace those of a model that returns its input. */
  static JsonObject description(String members) {
    JsonObject description =
        json(
            """
            precision: fp32, libtorch: '%s', settings: {},
            weights: [{name: 'layer.weight', role: parameter}, {name: 'layer.count', role: buffer}],
            calls: [{%s, graph: 0}], graphs: [[%s]], places: [{module: layer, line: 'net.py:7'}]
            """
                .formatted(LIBTORCH, CALL, returning(0)));
    json(members).asMap().forEach(description::add);
    return description;
  }

  static String graph(String nodes) {
    return "graphs: [[" + nodes + "]]";
  }

  static String returning(int value) {
    return "{op: return, args: [$%d], names: [y]}".formatted(value);
  }

  static ExportedModel load(Path folder, String members) throws IOException {
    return load(folder, "2", weights(), description(members).toString());
  }

  static ExportedModel load(
      Path folder, String version, Map<String, Tensor> tensors, String description)
      throws IOException {
    Path file = folder.resolve("model");
    Files.deleteIfExists(file);
    SafetensorsWriter.write(
        file,
        tensors,
        Map.of("format", "amp-parity-model", "version", version, "model", description));
    return ExportedModel.load(file);
  }

  private static JsonObject json(String members) {
    String text = VALUE.matcher(members).replaceAll("{value: $1}");
    text = WEIGHT.matcher(text).replaceAll("{weight: $1}");
    return JsonParser.parseString("{" + text + "}").getAsJsonObject();
  }
}
