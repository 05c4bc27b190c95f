package ampparity.training;

import java.io.IOException;
import java.nio.file.Path;
import java.util.Map;
import java.util.TreeMap;
import org.bytedeco.pytorch.Tensor;

/** Tensors in safetensors files, which is how to exchange them with Python. */
public final class Safetensors {
  private Safetensors() {}

  /** Returns all tensors of the file, by name. They are on the CPU, and join the current scope. */
  public static Map<String, Tensor> read(Path file) throws IOException {
    try (SafetensorsReader reader = SafetensorsReader.open(file)) {
      Map<String, Tensor> tensors = new TreeMap<>();
      for (Map.Entry<String, SafetensorsReader.Entry> named : reader.entries().entrySet()) {
        tensors.put(named.getKey(), reader.read(named.getValue()));
      }
      return tensors;
    }
  }

  /**
   * Whatever happens, the path then has the old file or the new one.
   *
   * @throws CheckpointException if the path has a file that this method did not write, or one that
   *     these tensors would spoil with inf or NaN
   */
  public static void write(Path file, Map<String, Tensor> tensors) throws IOException {
    SafetensorsWriter.write(
        file, tensors, Map.of("format", FileKind.TENSORS.format, FileKind.CONTENT, "tensors"));
  }
}
