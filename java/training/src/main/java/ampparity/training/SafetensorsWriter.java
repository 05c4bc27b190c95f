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
import java.util.concurrent.atomic.AtomicLong;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Tensor;

/** Writes a safetensors file, so that whatever happens, the path has the old file or the new. */
final class SafetensorsWriter {
  // Two threads may save to one path, and each needs a draft of its own.
  private static final AtomicLong SAVES = new AtomicLong();

  private SafetensorsWriter() {}

  static void write(Path file, Map<String, Tensor> tensors, Map<String, String> metadata)
      throws IOException {
    // The widest first, so that each tensor is aligned.
    List<String> names = new ArrayList<>(new TreeSet<>(tensors.keySet()));
    names.sort(Comparator.comparingInt(name -> -StoredType.of(tensors.get(name)).bytes));
    byte[] header = header(names, tensors, metadata);
    Path partial = null;
    try {
      Path target = behindLinks(file);
      Files.createDirectories(target.getParent());
      removeAbandoned(target.getParent(), target.getFileName().toString());
      String saver = ProcessHandle.current().pid() + "." + SAVES.incrementAndGet();
      partial = target.resolveSibling(target.getFileName() + "." + saver + ".partial");
      try (FileChannel out =
          FileChannel.open(
              partial,
              StandardOpenOption.CREATE,
              StandardOpenOption.TRUNCATE_EXISTING,
              StandardOpenOption.READ,
              StandardOpenOption.WRITE)) {
        keepPermissions(target, partial);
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
      Files.move(partial, target, StandardCopyOption.ATOMIC_MOVE);
    } catch (IOException e) {
      throw new CheckpointException(
          file,
          "cannot be written (" + e + "), and is as it was. Make room, or choose another path.");
    } finally {
      if (partial != null) {
        partial.toFile().delete();
      }
    }
  }

  /** So that a link stays a link, also one to a file that is not there yet. */
  private static Path behindLinks(Path file) throws IOException {
    Path target = file.toAbsolutePath();
    for (int hops = 0; hops < 40 && Files.isSymbolicLink(target); hops++) {
      target = target.resolveSibling(Files.readSymbolicLink(target));
    }
    return target;
  }

  private static void keepPermissions(Path old, Path fresh) throws IOException {
    if (Files.isRegularFile(old)
        && old.getFileSystem().supportedFileAttributeViews().contains("posix")) {
      Files.setPosixFilePermissions(fresh, Files.getPosixFilePermissions(old));
    }
  }

  private static byte[] header(
      List<String> names, Map<String, Tensor> tensors, Map<String, String> metadata) {
    Gson gson = new Gson();
    Map<String, String> notes = new TreeMap<>(metadata);
    notes.put(Checksum.KEY, Checksum.BLANK);
    notes.put("writer", Checksum.WRITER);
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
    Pattern partial = Pattern.compile(Pattern.quote(name) + "\\.(\\d{1,10})(\\.\\d+)?\\.partial");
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
