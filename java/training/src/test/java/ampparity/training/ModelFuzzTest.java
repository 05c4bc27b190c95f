package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;

import ampparity.amp.Autocast;
import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import com.google.gson.JsonPrimitive;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.EnumSet;
import java.util.List;
import java.util.Random;
import java.util.Set;
import java.util.function.Consumer;
import java.util.regex.MatchResult;
import java.util.regex.Pattern;
import java.util.zip.CRC32;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.GradMode;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/**
 * A model's file is changed at random, and its checksum renewed. It then runs, or gives a clear
 * error. If the JVM crashes, the file is left in the temporary folder.
 */
class ModelFuzzTest {
  private enum Outcome {
    NOT_LOADED,
    NOT_RUN,
    RUN
  }

  /** This is a value in a description, with the ways to replace and to remove it. */
  private record Spot(JsonElement value, Consumer<JsonElement> replace, Runnable remove) {}

  private static final Path RELEASED = Path.of("../../tests/released");
  private static final List<String> OPERATORS = AtenOperator.ALLOWED.stream().sorted().toList();
  private static final Pattern NUMBER = Pattern.compile("\\d+");
  private static final List<JsonElement> ODD =
      JsonParser.parseString(
              """
              [null, true, false, 0, 1, -1, 2, 99, 1.5, 1e400, 4611686018427387904,
               9223372036854775807, -9223372036854775808, 99999999999999999999, '', '.', 'é\\u0000',
               [], [[]], [0], [null], {}, {value: 0}, {weight: 0}, {float: nan}, {float: '0x0p+0'},
               {complex: [inf, nan]}, {dtype: bool}, {dtype: complex32}, {device: model},
               {layout: sparse_coo}, {memory_format: channels_last}, {op: exit}]
              """)
          .getAsJsonArray()
          .asList();

  private final PointerScope scope = new PointerScope();

  @TempDir Path folder;

  @AfterEach
  void close() {
    scope.close();
  }

  @Test
  void aFewChangesOfASmallModel() throws IOException {
    fuzzHandMade(HandMade.graph(GraphTest.VARIED), 150);
  }

  @Test
  @Tag("long")
  void manyChangesOfSmallModels() throws IOException {
    fuzzHandMade(HandMade.graph(GraphTest.VARIED), 20_000);
    for (String row : PreconditionsTest.ROWS) {
      fuzzHandMade(PreconditionsTest.graph(row, true), 2_000);
    }
  }

  @Test
  @Tag("long")
  void manyChangesOfTheStoredModels() throws IOException {
    Path batch = RELEASED.resolve("version-1/batch.safetensors");
    Tensor[] inputs = Safetensors.read(batch).values().toArray(Tensor[]::new);
    for (String version : List.of("version-1", "version-2")) {
      fuzz(RELEASED.resolve(version).resolve("model.safetensors"), inputs, 2_000);
    }
  }

  private void fuzzHandMade(String graph, int changes) throws IOException {
    HandMade.load(folder, graph).close();
    fuzz(folder.resolve("model"), new Tensor[] {torch.ones(2, 3)}, changes);
  }

  private void fuzz(Path original, Tensor[] inputs, int changes) throws IOException {
    byte[] bytes = Files.readAllBytes(original);
    Random random = new Random(Long.getLong("seed", 0));
    Set<Outcome> seen = EnumSet.noneOf(Outcome.class);
    for (int i = 0; i < changes; i++) {
      Path file = Files.write(folder.resolve("changed"), changed(bytes, random));
      try (PointerScope step = new PointerScope()) {
        seen.add(outcomeOf(file, inputs));
      }
      assertThat(GradMode.is_enabled() && !torch.is_autocast_enabled(DeviceType.CPU)).isTrue();
    }
    assertThat(seen).containsExactly(Outcome.values());
  }

  private static Outcome outcomeOf(Path file, Tensor[] inputs) throws IOException {
    try (ExportedModel model = ExportedModel.load(file).acceptOtherLibtorch();
        Autocast region = model.precision().autocast(DeviceType.CPU)) {
      model.outputs(inputs);
      return Outcome.RUN;
    } catch (CheckpointException refusal) {
      assertClear(refusal);
      return Outcome.NOT_LOADED;
    } catch (IllegalArgumentException | IllegalStateException refusal) {
      assertClear(refusal);
      return Outcome.NOT_RUN;
    }
  }

  /** It stems from a check of ours or of libtorch's, and not from a slip such as a null. */
  private static void assertClear(Exception refusal) {
    assertThat(refusal.getMessage()).isNotBlank().doesNotContain("frame #", "java.lang");
    Throwable cause = refusal.getCause();
    Set<Class<?>> ofChecks =
        Set.of(IllegalArgumentException.class, ArithmeticException.class, RuntimeException.class);
    if (cause != null && !ofChecks.contains(cause.getClass())) {
      throw new AssertionError("This error is not clear.", refusal);
    }
  }

  private static byte[] changed(byte[] file, Random random) {
    int end = Long.BYTES + ByteBuffer.wrap(file).order(ByteOrder.LITTLE_ENDIAN).getInt();
    byte[] header = Arrays.copyOfRange(file, Long.BYTES, end);
    if (random.nextInt(5) == 0) {
      header[random.nextInt(header.length)] ^= (byte) (1 << random.nextInt(Byte.SIZE));
    } else {
      JsonElement parsed = JsonParser.parseString(new String(header, StandardCharsets.UTF_8));
      JsonObject metadata = parsed.getAsJsonObject().getAsJsonObject(SafetensorsReader.METADATA);
      JsonElement description = JsonParser.parseString(metadata.get("model").getAsString());
      do {
        change(description, random);
      } while (random.nextInt(4) == 0);
      metadata.addProperty("model", description.toString());
      header = parsed.toString().getBytes(StandardCharsets.UTF_8);
    }
    ByteBuffer whole = ByteBuffer.allocate(Long.BYTES + header.length + file.length - end);
    whole.order(ByteOrder.LITTLE_ENDIAN).putLong(header.length).put(header);
    whole.put(file, end, file.length - end);
    int position = (int) Checksum.position(header);
    if (position >= 0) {
      CRC32 crc = new CRC32();
      crc.update(whole.put(position, Checksum.BLANK.getBytes(StandardCharsets.UTF_8)).array());
      whole.put(position, Checksum.digits(crc).getBytes(StandardCharsets.UTF_8));
    }
    return whole.array();
  }

  private static void change(JsonElement description, Random random) {
    JsonObject members = description.getAsJsonObject();
    if (members.get("source") instanceof JsonPrimitive source && random.nextBoolean()) {
      members.addProperty("source", withAnotherNumber(source.getAsString(), random));
      return;
    }
    List<Spot> spots = new ArrayList<>();
    collect(description, spots);
    Spot spot = any(spots, random);
    switch (random.nextInt(6)) {
      case 0 -> spot.remove().run();
      case 1 -> spot.replace().accept(any(spots, random).value().deepCopy());
      case 2 -> spot.replace().accept(any(ODD, random).deepCopy());
      default -> spot.replace().accept(similar(spot.value(), random));
    }
  }

  /** Such a change often passes the reader, and so reaches libtorch. */
  private static JsonElement similar(JsonElement value, Random random) {
    if (value instanceof JsonPrimitive plain && plain.isNumber()) {
      return new JsonPrimitive((long) plain.getAsDouble() + random.nextInt(-3, 4));
    } else if (value instanceof JsonPrimitive plain && plain.isBoolean()) {
      return new JsonPrimitive(!plain.getAsBoolean());
    } else if (value.toString().startsWith("\"aten::")) {
      return new JsonPrimitive("aten::" + any(OPERATORS, random));
    } else if (value instanceof JsonArray items && !items.isEmpty()) {
      items.asList().add(random.nextInt(items.size()), any(items.asList(), random).deepCopy());
      return items;
    }
    return any(ODD, random).deepCopy();
  }

  private static String withAnotherNumber(String source, Random random) {
    MatchResult number = any(NUMBER.matcher(source + "0").results().toList(), random);
    String other = random.nextBoolean() ? "" + random.nextInt(-2, 9) : "" + any(ODD, random);
    return source.substring(0, number.start())
        + other
        + source.substring(Math.min(number.end(), source.length()));
  }

  private static void collect(JsonElement json, List<Spot> spots) {
    if (json instanceof JsonObject object) {
      for (String key : object.keySet()) {
        spots.add(new Spot(object.get(key), it -> object.add(key, it), () -> object.remove(key)));
        collect(object.get(key), spots);
      }
    } else if (json instanceof JsonArray array) {
      for (int i = 0; i < array.size(); i++) {
        int index = i;
        spots.add(new Spot(array.get(i), it -> array.set(index, it), () -> array.remove(index)));
        collect(array.get(i), spots);
      }
    }
  }

  private static <T> T any(List<T> choices, Random random) {
    return choices.get(random.nextInt(choices.size()));
  }
}
