package ampparity.training;

import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.Strictness;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.FileChannel;
import java.nio.charset.CharacterCodingException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.MemoryFormatOptional;
import org.bytedeco.pytorch.ScalarTypeOptional;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorOptions;
import org.bytedeco.pytorch.global.torch;

/**
 * This is a safetensors file whose header and checksum hold. No size in it is believed unchecked.
 */
final class SafetensorsReader implements AutoCloseable {
  static final String METADATA = "__metadata__";
  static final long LARGEST_HEADER = 1 << 25;
  static final Gson STRICT = new GsonBuilder().setStrictness(Strictness.STRICT).create();

  private static final int MOST_DIMENSIONS = 64;

  /** The shape is the one that torch gives the tensor. */
  record Entry(StoredType type, List<Long> shape, long start, long end) {
    long[] sizes() {
      return shape.stream().mapToLong(Long::longValue).toArray();
    }
  }

  private final Path path;
  private final FileChannel file;
  private final Map<String, Entry> entries = new LinkedHashMap<>();
  private final Map<String, String> metadata = new HashMap<>();

  private SafetensorsReader(Path path, FileChannel file) {
    this.path = path;
    this.file = file;
  }

  static SafetensorsReader open(Path path) throws IOException {
    if (!Files.isRegularFile(path)) {
      throw new CheckpointException(path, "is not there, or is no file. Check the path.");
    }
    SafetensorsReader reader = new SafetensorsReader(path, FileChannel.open(path));
    try {
      reader.check();
      return reader;
    } catch (IOException | RuntimeException e) {
      reader.close();
      throw e;
    }
  }

  Map<String, Entry> entries() {
    return entries;
  }

  Map<String, String> metadata() {
    return metadata;
  }

  /** Returns a new tensor on the CPU, in the current scope. */
  Tensor read(Entry entry) throws IOException {
    Tensor tensor;
    try (PointerScope scope = new PointerScope()) {
      TensorOptions options = new TensorOptions().dtype(new ScalarTypeOptional(entry.type().dtype));
      long[] count = {(entry.end() - entry.start()) / entry.type().bytes};
      Tensor flat = torch.empty(count, options, new MemoryFormatOptional());
      fill(flat, entry);
      tensor = (entry.shape().isEmpty() ? flat.squeeze() : flat.view(entry.sizes())).detach();
      tensor.retainReference();
    }
    try (tensor) {
      return new Tensor(tensor);
    }
  }

  /** Reads straight into its memory where that can be done. Its shape is the entry's. */
  void readInto(Tensor target, Entry entry) throws IOException {
    try (PointerScope scope = new PointerScope()) {
      if (TensorBytes.isPlain(target) && StoredType.of(target) == entry.type()) {
        fill(target, entry);
      } else {
        target.detach().copy_(read(entry));
      }
    }
  }

  @Override
  public void close() throws IOException {
    file.close();
  }

  private void fill(Tensor tensor, Entry entry) throws IOException {
    long position = entry.start();
    for (ByteBuffer piece : TensorBytes.of(tensor)) {
      position += fill(piece, position).limit();
    }
  }

  private ByteBuffer fill(ByteBuffer buffer, long position) throws IOException {
    while (buffer.hasRemaining()) {
      if (file.read(buffer, position + buffer.position()) < 0) {
        throw damaged("is truncated");
      }
    }
    return buffer;
  }

  private void check() throws IOException {
    byte[] header = readHeader();
    try {
      String json = StandardCharsets.UTF_8.newDecoder().decode(ByteBuffer.wrap(header)).toString();
      parse(STRICT.fromJson(json, JsonObject.class), Long.BYTES + (long) header.length);
    } catch (CharacterCodingException | RuntimeException malformed) {
      throw damaged("has a malformed header");
    }
    checkLayout(Long.BYTES + (long) header.length);
    // Someone else's key of that name means something else.
    if (Checksum.WRITER.equals(metadata.get("writer"))
        || metadata.getOrDefault("format", "").startsWith(Checksum.WRITER)) {
      long position = Checksum.position(header);
      if (position < 0 || !Checksum.of(file, position).equals(metadata.get(Checksum.KEY))) {
        throw damaged("fails its checksum");
      }
    }
  }

  private byte[] readHeader() throws IOException {
    if (file.size() == 0) {
      throw damaged("is empty");
    }
    ByteBuffer start = fill(ByteBuffer.allocate(Long.BYTES + 1).order(ByteOrder.LITTLE_ENDIAN), 0);
    long length = start.getLong(0);
    boolean isJson = start.get(Long.BYTES) == '{';
    boolean isZip = start.getInt(0) == 0x04034b50;
    boolean isPickle = start.get(0) == (byte) 0x80 && start.get(1) >= 2 && start.get(1) <= 5;
    if (!isJson && (isZip || isPickle)) {
      throw new CheckpointException(
          path,
          "looks like a torch.save file. Convert it: amp-parity convert "
              + path
              + " OUT.safetensors");
    }
    if (!isJson) {
      throw new CheckpointException(path, "is not a safetensors file. Check the path.");
    }
    if (length < 0 || length > LARGEST_HEADER) {
      throw damaged(
          "claims a header of "
              + Long.toUnsignedString(length)
              + " bytes, over the limit of 32 MiB");
    }
    return fill(ByteBuffer.allocate((int) length), Long.BYTES).array();
  }

  /** Throws an unchecked exception at anything of the wrong type or out of range. */
  private void parse(JsonObject header, long dataStart) throws CheckpointException {
    for (Map.Entry<String, JsonElement> member : header.entrySet()) {
      if (member.getKey().equals(METADATA)) {
        if (!member.getValue().isJsonNull()) {
          member.getValue().getAsJsonObject().asMap().forEach((k, v) -> metadata.put(k, text(v)));
        }
        continue;
      }
      JsonObject fields = member.getValue().getAsJsonObject();
      List<Long> offsets = counts(fields.getAsJsonArray("data_offsets"));
      require(offsets.size() == 2);
      StoredType type = typeOf(member.getKey(), text(fields.get("dtype")));
      entries.put(
          member.getKey(),
          new Entry(
              type,
              shapeOf(member.getKey(), type, counts(fields.getAsJsonArray("shape"))),
              Math.addExact(dataStart, offsets.get(0)),
              Math.addExact(dataStart, offsets.get(1))));
    }
  }

  private StoredType typeOf(String name, String dtype) throws CheckpointException {
    if (dtype.equals("F6_E2M3") || dtype.equals("F6_E3M2")) {
      throw new CheckpointException(
          path,
          "holds %s as %s, and torch has no 6-bit floats. Use a file with another dtype."
              .formatted(name, dtype));
    }
    return StoredType.valueOf(dtype);
  }

  private List<Long> shapeOf(String name, StoredType type, List<Long> inFile)
      throws CheckpointException {
    if (type != StoredType.F4) {
      return inFile;
    }
    List<Long> shape = new ArrayList<>(inFile);
    int last = shape.size() - 1;
    if (shape.get(last) % 2 != 0) {
      throw new CheckpointException(
          path,
          "holds %s as F4 of the shape %s, which torch cannot pack in pairs. Pad its last dimension."
              .formatted(name, inFile));
    }
    shape.set(last, shape.get(last) / 2);
    return shape;
  }

  private static String text(JsonElement element) {
    require(element.getAsJsonPrimitive().isString());
    return element.getAsString();
  }

  /** As it is written, each is digits alone: not a string, a fraction or negative. */
  private static List<Long> counts(JsonArray array) {
    require(array.size() <= MOST_DIMENSIONS);
    array.forEach(count -> require(count.toString().matches("\\d+")));
    return array.asList().stream().map(count -> Long.valueOf(count.toString())).toList();
  }

  private static void require(boolean holds) {
    if (!holds) {
      throw new IllegalArgumentException();
    }
  }

  /** The tensors tile the data exactly, so none can be larger than the file. */
  private void checkLayout(long dataStart) throws IOException {
    List<Entry> inOrder = new ArrayList<>(entries.values());
    inOrder.sort(Comparator.comparingLong(Entry::start).thenComparingLong(Entry::end));
    long end = dataStart;
    for (Entry entry : inOrder) {
      // In double, where an absurd shape cannot wrap around to a plausible size.
      double bytes =
          entry.shape().stream().mapToDouble(n -> n).reduce(entry.type().bytes, (a, b) -> a * b);
      if (entry.start() != end || bytes != entry.end() - entry.start()) {
        throw damaged("claims sizes that do not add up, such as the shape " + entry.shape());
      }
      end = entry.end();
    }
    if (end != file.size()) {
      throw damaged(
          (end > file.size() ? "is truncated: it has " : "has ")
              + file.size()
              + " bytes, where its header claims "
              + end);
    }
  }

  private CheckpointException damaged(String cause) {
    return new CheckpointException(path, cause + ". Use an earlier checkpoint, or copy it again.");
  }
}
