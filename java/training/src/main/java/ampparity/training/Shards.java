package ampparity.training;

import ampparity.training.SafetensorsReader.Entry;
import com.google.gson.JsonElement;
import com.google.gson.JsonParser;
import java.io.IOException;
import java.nio.charset.CharacterCodingException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.IdentityHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import org.bytedeco.pytorch.Tensor;

/** These are the tensors of one safetensors file, or of all that an index of shards names. */
final class Shards implements AutoCloseable {
  private final List<SafetensorsReader> readers = new ArrayList<>();
  private final Map<String, Entry> entries = new HashMap<>();
  private final IdentityHashMap<Entry, SafetensorsReader> homes = new IdentityHashMap<>();

  private Shards() {}

  static Shards open(Path file) throws IOException {
    Shards shards = new Shards();
    try {
      for (Path shard : filesOf(file)) {
        SafetensorsReader reader = SafetensorsReader.open(shard);
        shards.readers.add(reader);
        shards.entries.putAll(reader.entries());
        reader.entries().values().forEach(entry -> shards.homes.put(entry, reader));
      }
      return shards;
    } catch (IOException | RuntimeException e) {
      shards.close();
      throw e;
    }
  }

  Map<String, Entry> entries() {
    return entries;
  }

  Map<String, String> metadata() {
    return readers.size() == 1 ? readers.get(0).metadata() : Map.of();
  }

  Tensor read(Entry entry) throws IOException {
    return homes.get(entry).read(entry);
  }

  void readInto(Tensor target, Entry entry) throws IOException {
    homes.get(entry).readInto(target, entry);
  }

  @Override
  public void close() throws IOException {
    for (SafetensorsReader reader : readers) {
      reader.close();
    }
  }

  private static List<Path> filesOf(Path file) throws IOException {
    if (!file.toString().toLowerCase(Locale.ROOT).endsWith(".json") || !Files.isRegularFile(file)) {
      return List.of(file);
    }
    try {
      JsonElement index = JsonParser.parseString(Files.readString(file));
      return index.getAsJsonObject().getAsJsonObject("weight_map").asMap().values().stream()
          .map(name -> file.resolveSibling(Path.of(name.getAsString()).getFileName()))
          .distinct()
          .toList();
    } catch (CharacterCodingException | RuntimeException malformed) {
      throw new CheckpointException(
          file, "is no index of shards. Name the index or a safetensors file, or copy it again.");
    }
  }
}
