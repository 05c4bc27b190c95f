package ampparity.training;

import com.google.gson.Gson;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.FileChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.TreeSet;
import java.util.zip.CRC32;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Tensor;

/** Writes a safetensors file through {@link Output}, and never a spoilt one over a good one. */
final class SafetensorsWriter {
  private SafetensorsWriter() {}

  /** The metadata says which {@link FileKind} it is. */
  static void write(Path file, Map<String, Tensor> tensors, Map<String, String> metadata)
      throws IOException {
    Map<String, String> marks = new TreeMap<>(metadata);
    marks.put(Checksum.KEY, Checksum.BLANK);
    marks.put("writer", Checksum.WRITER);
    // The widest first, so that each tensor is aligned.
    List<String> names = new ArrayList<>(new TreeSet<>(tensors.keySet()));
    names.sort(Comparator.comparingInt(name -> -StoredType.of(tensors.get(name)).bytes));
    byte[] header = header(names, tensors, marks);
    if (header.length > SafetensorsReader.LARGEST_HEADER) {
      throw new CheckpointException(
          file, "was not written, since its header would be over 32 MiB. Split it up.");
    }
    new Output(file, FileKind.of(marks).orElseThrow())
        .write(
            out -> {
              Spoilage.keepAGoodFile(file, tensors);
              fill(out, header, names.stream().map(tensors::get).toList());
            });
  }

  private static byte[] header(
      List<String> names, Map<String, Tensor> tensors, Map<String, String> metadata) {
    if (names.contains(SafetensorsReader.METADATA)) {
      throw new IllegalArgumentException(
          "The format keeps the name "
              + SafetensorsReader.METADATA
              + " for itself. Choose another.");
    }
    Map<String, Object> header = new LinkedHashMap<>(Map.of(SafetensorsReader.METADATA, metadata));
    long start = 0;
    for (String name : names) {
      Tensor tensor = tensors.get(name);
      StoredType type = StoredType.of(tensor);
      long[] offsets = {start, start + tensor.numel() * type.bytes};
      long[] shape = type.shapeInFile(tensor.shape());
      header.put(
          name,
          new TreeMap<>(Map.of("dtype", type.name(), "shape", shape, "data_offsets", offsets)));
      start = offsets[1];
    }
    String json = new Gson().toJson(header);
    int padding = -json.getBytes(StandardCharsets.UTF_8).length & 7;
    return (json + " ".repeat(padding)).getBytes(StandardCharsets.UTF_8);
  }

  private static void fill(FileChannel out, byte[] header, List<Tensor> tensors)
      throws IOException {
    CRC32 crc = new CRC32();
    ByteBuffer length = ByteBuffer.allocate(Long.BYTES).order(ByteOrder.LITTLE_ENDIAN);
    put(out, length.putLong(0, header.length), crc);
    put(out, ByteBuffer.wrap(header), crc);
    for (Tensor tensor : tensors) {
      try (PointerScope scope = new PointerScope()) {
        for (ByteBuffer piece : TensorBytes.of(TensorBytes.plain(tensor))) {
          put(out, piece, crc);
        }
      }
    }
    ByteBuffer digits = StandardCharsets.US_ASCII.encode(Checksum.digits(crc));
    put(out.position(Checksum.position(header)), digits, crc);
  }

  private static void put(FileChannel out, ByteBuffer bytes, CRC32 crc) throws IOException {
    crc.update(bytes.duplicate());
    while (bytes.hasRemaining()) {
      out.write(bytes);
    }
  }
}
