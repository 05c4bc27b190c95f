package ampparity.training;

import com.google.gson.JsonObject;
import java.io.IOException;
import java.io.InputStream;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.zip.CRC32;

/**
 * These are the kinds of file that we write, each told by its format, as in
 * python_ref/_files/kinds.py.
 */
enum FileKind {
  CHECKPOINT("a checkpoint", "amp-parity-checkpoint"),
  MODEL("an exported model", "amp-parity-model"),
  WEIGHTS("a file of weights", "pt"), // the format that Hugging Face requires
  TENSORS("a file of plain tensors", "pt"),
  TRACE("a trace", "amp-parity-trace"),
  /** Hugging Face's JSON has no room for a mark, so the weights beside it have its checksum. */
  CONFIG("a configuration", "");

  static final List<String> BESIDE_A_CONFIG =
      List.of("model.safetensors", "adapter_model.safetensors");

  /** This is the key of the metadata that only plain tensors have. */
  static final String CONTENT = "content";

  private static final int LONGEST_FIRST_LINE = 1 << 16;

  final String description;
  final String format;

  FileKind(String description, String format) {
    this.description = description;
    this.format = format;
  }

  /** Returns the kind of a safetensors file that has this metadata, if it is one of ours. */
  static Optional<FileKind> of(Map<String, String> metadata) {
    String format = metadata.get("format");
    if (CHECKPOINT.format.equals(format)) {
      return Optional.of(CHECKPOINT);
    }
    if (MODEL.format.equals(format)) {
      return Optional.of(MODEL);
    }
    if (WEIGHTS.format.equals(format) && Checksum.WRITER.equals(metadata.get("writer"))) {
      return Optional.of(metadata.containsKey(CONTENT) ? TENSORS : WEIGHTS);
    }
    return Optional.empty();
  }

  /** Returns what the metadata of the weights has under the name of a configuration. */
  static String markOf(byte[] config) {
    CRC32 crc = new CRC32();
    crc.update(config);
    return Checksum.digits(crc);
  }

  /** Reads only the start of the file, so that a truncated one is still known. */
  boolean recognises(Path file) throws IOException {
    if (this == CONFIG) {
      return isMarkedBeside(file);
    }
    try (InputStream in = Files.newInputStream(file)) {
      return this == TRACE
          ? format.equals(textsIn(objectIn(firstLine(in))).get("format"))
          : of(metadata(in)).equals(Optional.of(this));
    }
  }

  private static boolean isMarkedBeside(Path config) throws IOException {
    String mark = markOf(Files.readAllBytes(config));
    for (Path weights : BESIDE_A_CONFIG.stream().map(config::resolveSibling).toList()) {
      if (Files.isRegularFile(weights)) {
        try (InputStream in = Files.newInputStream(weights)) {
          if (metadata(in).getOrDefault(config.getFileName().toString(), "").contains(mark)) {
            return true;
          }
        }
      }
    }
    return false;
  }

  private static String firstLine(InputStream in) throws IOException {
    return text(in, LONGEST_FIRST_LINE).lines().findFirst().orElse("");
  }

  private static Map<String, String> metadata(InputStream in) throws IOException {
    byte[] start = Arrays.copyOf(in.readNBytes(Long.BYTES), Long.BYTES);
    long length = ByteBuffer.wrap(start).order(ByteOrder.LITTLE_ENDIAN).getLong();
    if (length < 0 || length > SafetensorsReader.LARGEST_HEADER) {
      return Map.of();
    }
    JsonObject header = objectIn(text(in, (int) length));
    return header.get(SafetensorsReader.METADATA) instanceof JsonObject metadata
        ? textsIn(metadata)
        : Map.of();
  }

  private static String text(InputStream in, int mostBytes) throws IOException {
    return new String(in.readNBytes(mostBytes), StandardCharsets.UTF_8);
  }

  private static JsonObject objectIn(String json) {
    try {
      return SafetensorsReader.STRICT.fromJson(json, JsonObject.class).getAsJsonObject();
    } catch (RuntimeException noObject) {
      return new JsonObject();
    }
  }

  private static Map<String, String> textsIn(JsonObject object) {
    Map<String, String> texts = new HashMap<>();
    object.asMap().forEach((k, v) -> texts.put(k, v.isJsonPrimitive() ? v.getAsString() : ""));
    return texts;
  }
}
