package ampparity.training;

import com.google.gson.Gson;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.FileChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.DirectoryStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.nio.file.StandardOpenOption;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Comparator;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.TreeMap;
import java.util.TreeSet;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Tensor;

/** Writes a safetensors file, so that whatever happens, the path has the old file or the new. */
final class SafetensorsWriter {
  private SafetensorsWriter() {}

  static void write(Path file, Map<String, Tensor> tensors, Map<String, String> metadata)
      throws IOException {
    // The widest first, so that each tensor is aligned.
    List<String> names = new ArrayList<>(new TreeSet<>(tensors.keySet()));
    names.sort(Comparator.comparingInt(name -> -StoredType.of(tensors.get(name)).bytes));
    byte[] header = header(names, tensors, metadata);
    Path folder = file.toAbsolutePath().getParent();
    Path partial =
        file.resolveSibling(file.getFileName() + "." + ProcessHandle.current().pid() + ".partial");
    try {
      Files.createDirectories(folder);
      removeAbandoned(folder, file.getFileName().toString());
      try (FileChannel out =
          FileChannel.open(
              partial,
              StandardOpenOption.CREATE,
              StandardOpenOption.TRUNCATE_EXISTING,
              StandardOpenOption.READ,
              StandardOpenOption.WRITE)) {
        put(
            out,
            ByteBuffer.allocate(Long.BYTES)
                .order(ByteOrder.LITTLE_ENDIAN)
                .putLong(0, header.length));
        put(out, ByteBuffer.wrap(header));
        for (String name : names) {
          put(out, tensors.get(name));
        }
        long position = Checksum.position(header);
        String checksum = Checksum.of(out, position);
        put(out.position(position), StandardCharsets.US_ASCII.encode(checksum));
        out.force(true);
      }
      Files.move(partial, file, StandardCopyOption.ATOMIC_MOVE);
    } catch (IOException e) {
      throw new CheckpointException(
          file,
          "cannot be written (" + e + "), and is as it was. Make room, or choose another path.");
    } finally {
      partial.toFile().delete();
    }
  }

  private static byte[] header(
      List<String> names, Map<String, Tensor> tensors, Map<String, String> metadata) {
    Gson gson = new Gson();
    Map<String, String> notes = new TreeMap<>(metadata);
    notes.put(Checksum.KEY, Checksum.BLANK);
    Map<String, Object> header = new LinkedHashMap<>(Map.of(SafetensorsReader.METADATA, notes));
    long start = 0;
    for (String name : names) {
      Tensor tensor = tensors.get(name);
      long[] offsets = {start, start + tensor.numel() * tensor.element_size()};
      header.put(
          name,
          new TreeMap<>(
              Map.of(
                  "dtype",
                  StoredType.of(tensor).name(),
                  "shape",
                  tensor.shape(),
                  "data_offsets",
                  offsets)));
      start = offsets[1];
    }
    String json = gson.toJson(header);
    int padding = -json.getBytes(StandardCharsets.UTF_8).length & 7;
    return (json + " ".repeat(padding)).getBytes(StandardCharsets.UTF_8);
  }

  private static void put(FileChannel out, Tensor tensor) throws IOException {
    try (PointerScope scope = new PointerScope()) {
      Tensor dense = tensor.is_sparse() ? tensor.to_dense() : tensor;
      for (ByteBuffer piece : TensorBytes.of(dense.detach().cpu().contiguous())) {
        put(out, piece);
      }
    }
  }

  private static void put(FileChannel out, ByteBuffer bytes) throws IOException {
    while (bytes.hasRemaining()) {
      out.write(bytes);
    }
  }

  /** What a killed process left of its save. */
  private static void removeAbandoned(Path folder, String name) throws IOException {
    Pattern partial = Pattern.compile(Pattern.quote(name) + "\\.(\\d{1,10})\\.partial");
    try (DirectoryStream<Path> files = Files.newDirectoryStream(folder)) {
      for (Path other : files) {
        Matcher found = partial.matcher(other.getFileName().toString());
        if (found.matches() && ProcessHandle.of(Long.parseLong(found.group(1))).isEmpty()) {
          // Python's is a folder.
          Optional.ofNullable(other.toFile().listFiles()).stream()
              .flatMap(Arrays::stream)
              .forEach(java.io.File::delete);
          other.toFile().delete();
        }
      }
    }
  }
}
