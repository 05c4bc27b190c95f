package ampparity.training;

import com.google.gson.JsonElement;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import java.util.zip.CRC32;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Tensor;

/**
 * This writes the folder that Hugging Face's {@code save_pretrained} would, from the description
 * that parity_tests/export/pretrained.py has put into an exported model.
 */
final class Pretrained {
  private static final Set<String> CONFIGS =
      Set.of("config.json", "generation_config.json", "adapter_config.json");
  private static final String WRAPPER = "wrapper.safetensors";
  // These are all that from_pretrained or PEFT would take for a part of the model.
  private static final Pattern PART_OF_A_MODEL =
      Pattern.compile(
          "(adapter_|generation_)?config\\.json|wrapper\\.safetensors"
              + "|(adapter_|pytorch_)?model(-\\d+-of-\\d+)?\\.(safetensors|bin)(\\.index\\.json)?");
  private static final String OUR_OWN_WAY = " Checkpoint.saveWeights keeps all of its weights.";

  private record Description(
      String refusal,
      Map<String, String> configs,
      Map<String, Map<String, JsonElement>> tensors,
      Map<String, String> omitted) {}

  private final Path folder;
  private final Map<String, byte[]> configs = new TreeMap<>();
  private final Map<String, Map<String, Tensor>> files = new TreeMap<>();

  /** The description is null or JSON's null if the model has none. */
  static void save(Path folder, Module model, JsonElement description) throws IOException {
    try (PointerScope scope = new PointerScope()) {
      Pretrained pretrained;
      try {
        Description parsed = SafetensorsReader.STRICT.fromJson(description, Description.class);
        pretrained = new Pretrained(folder, parsed, Weights.of(model));
      } catch (RuntimeException malformed) {
        String reason = Libtorch.reasonOf(malformed).lines().findFirst().orElse("");
        throw refusal(folder, "Its file is malformed (" + reason + "). Export it again.");
      }
      pretrained.requireNothingIsLost();
      pretrained.write();
    }
  }

  private Pretrained(Path folder, Description description, Map<String, Tensor> weights)
      throws CheckpointException {
    this.folder = folder;
    if (description == null) {
      throw refusal(folder, "It is no Hugging Face model, or an older amp-parity has exported it.");
    }
    if (description.refusal() != null) {
      throw refusal(folder, description.refusal());
    }
    requireKnownNames(description);
    Origins origins = new Origins(weights);
    for (Map.Entry<String, String> omitted : description.omitted().entrySet()) {
      if (!checksumOf(origins.named(omitted.getKey())).equals(omitted.getValue())) {
        throw refusal(
            folder,
            omitted.getKey()
                + " has changed since the export, and the folder would leave it out. Name its"
                + " module in an adapter's modules_to_save, and export again.");
      }
    }
    description
        .configs()
        .forEach((name, text) -> configs.put(name, text.getBytes(StandardCharsets.UTF_8)));
    description.tensors().forEach((name, tensors) -> files.put(name, origins.follow(tensors)));
  }

  /** The model's file is data, and must not choose where we write. */
  private static void requireKnownNames(Description description) {
    Set<String> names = description.tensors().keySet();
    List<String> main = names.stream().filter(name -> !name.equals(WRAPPER)).toList();
    if (main.size() != 1
        || !FileKind.BESIDE_A_CONFIG.containsAll(main)
        || !CONFIGS.containsAll(description.configs().keySet())) {
      throw new IllegalArgumentException(
          "it names the files " + names + " and " + description.configs().keySet());
    }
  }

  private void requireNothingIsLost() throws IOException {
    requireNoOtherModel();
    for (String name : files.keySet()) {
      new Output(folder.resolve(name), FileKind.WEIGHTS).requireWritable();
    }
    for (String name : configs.keySet()) {
      if (!isCurrent(name)) {
        new Output(folder.resolve(name), FileKind.CONFIG).requireWritable();
      }
    }
    // Each write looks for itself, but this file comes second, when the first is replaced already.
    if (files.containsKey(WRAPPER)) {
      Spoilage.keepAGoodFile(folder.resolve(WRAPPER), files.get(WRAPPER));
    }
  }

  private void requireNoOtherModel() throws IOException {
    if (!Files.exists(folder)) {
      return;
    }
    if (!Files.isDirectory(folder)) {
      throw new CheckpointException(folder, "is a file. Name a folder.");
    }
    try (Stream<Path> present = Files.list(folder)) {
      List<String> others =
          present
              .map(file -> file.getFileName().toString())
              .filter(PART_OF_A_MODEL.asMatchPredicate())
              .filter(name -> !files.containsKey(name) && !configs.containsKey(name))
              .sorted()
              .toList();
      if (!others.isEmpty()) {
        throw new CheckpointException(
            folder,
            "has %s of another model, which would be mixed up with this one. Choose another folder."
                .formatted(String.join(", ", others)));
      }
    }
  }

  /** The weights come first, since they are what fills a disk. */
  private void write() throws IOException {
    Map<String, String> metadata = new HashMap<>(Map.of("format", FileKind.WEIGHTS.format));
    for (String name : configs.keySet()) {
      Path file = folder.resolve(name);
      // A config that is about to be replaced has to stay known as ours until then.
      String old = isCurrent(name) || !Files.isRegularFile(file) ? "" : " " + markOf(file);
      metadata.put(name, FileKind.markOf(configs.get(name)) + old);
    }
    for (Map.Entry<String, Map<String, Tensor>> file : files.entrySet()) {
      SafetensorsWriter.write(folder.resolve(file.getKey()), file.getValue(), metadata);
    }
    for (String name : configs.keySet()) {
      ByteBuffer text = ByteBuffer.wrap(configs.get(name));
      if (!isCurrent(name)) {
        new Output(folder.resolve(name), FileKind.CONFIG)
            .write(
                out -> {
                  while (text.hasRemaining()) {
                    out.write(text);
                  }
                });
      }
    }
  }

  private boolean isCurrent(String config) throws IOException {
    Path file = folder.resolve(config);
    return Files.isRegularFile(file)
        && Arrays.equals(Files.readAllBytes(file), configs.get(config));
  }

  private static String markOf(Path config) throws IOException {
    return FileKind.markOf(Files.readAllBytes(config));
  }

  private static String checksumOf(Tensor tensor) {
    CRC32 crc = new CRC32();
    try (PointerScope scope = new PointerScope()) {
      TensorBytes.of(TensorBytes.plain(tensor)).forEach(crc::update);
    }
    return Checksum.digits(crc);
  }

  private static CheckpointException refusal(Path folder, String reason) {
    return new CheckpointException(folder, "cannot hold this model. " + reason + OUR_OWN_WAY);
  }
}
