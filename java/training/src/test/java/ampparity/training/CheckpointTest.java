package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import ampparity.amp.GradScaler;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.FileChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.nio.file.attribute.PosixFilePermission;
import java.nio.file.attribute.PosixFilePermissions;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;

class CheckpointTest {
  private final PointerScope scope = new PointerScope();
  private final Run run = new Run(3);
  private Path file;
  private Path weights;
  private byte[] saved;
  @TempDir Path folder;

  private static final class Run {
    final Dense model;
    final Adam optimizer;
    final GradScaler scaler = GradScaler.builder().initScale(4).build();
    final Checkpoint checkpoint;

    Run(long inputs) {
      model = new Dense(inputs, 2);
      optimizer = new Adam(model.parameters(), 0.1);
      checkpoint = new Checkpoint(model, List.of(optimizer), scaler);
    }

    void step() {
      optimizer.zeroGrad();
      scaler.scale(model.forward(torch.randn(model.weight().size(1))).sum()).backward();
      scaler.step(optimizer);
      scaler.update();
    }
  }

  @BeforeEach
  void save() throws IOException {
    file = folder.resolve("new folder/run.safetensors");
    weights = folder.resolve("weights");
    run.step();
    saved = bytesOf(run);
    Files.createDirectories(file.getParent());
    Files.write(file, saved);
  }

  @AfterEach
  void closeScope() {
    scope.close();
  }

  private byte[] bytesOf(Run source) throws IOException {
    Path copy = folder.resolve("copy");
    source.checkpoint.save(copy, new Checkpoint.Progress(1, 2, Map.of("kind", "test")));
    return Files.readAllBytes(copy);
  }

  private void assertRefused(byte[] content, String words) throws IOException {
    Files.write(file, content);
    assertThatThrownBy(() -> run.checkpoint.load(file, Map.of()))
        .isInstanceOf(CheckpointException.class)
        .hasMessageContainingAll(file.toString(), words);
  }

  private static byte[] withHeader(String json, int dataBytes) {
    byte[] header = json.getBytes(StandardCharsets.UTF_8);
    ByteBuffer bytes = ByteBuffer.allocate(8 + header.length + dataBytes);
    return bytes.order(ByteOrder.LITTLE_ENDIAN).putLong(header.length).put(header).array();
  }

  @Test
  void aLoadRestoresEveryByte() throws IOException {
    Run other = new Run(3);
    other.optimizer.setLearningRate(0, 0.5);
    assertThat(bytesOf(other)).isNotEqualTo(saved);
    assertThat(other.checkpoint.load(file, Map.of("kind", "test")).position()).isEqualTo(2);
    assertThat(bytesOf(other)).isEqualTo(saved);
  }

  @Test
  void allProblemsAreListedTogetherAndNothingChanges() throws IOException {
    Run other = new Run(5);
    other.model.register_parameter("extra", torch.ones(1));
    run.model.register_parameter("spare", torch.ones(1));
    Files.write(file, bytesOf(run));
    byte[] before = bytesOf(other);
    assertThatThrownBy(() -> other.checkpoint.load(file, Map.of("kind", "other")))
        .hasMessageContainingAll(
            "missing: extra",
            "unexpected: spare",
            "weight is [2, 3], not [2, 5]",
            "kind is test, not other");
    assertThat(bytesOf(other)).isEqualTo(before);
  }

  @Test
  void aScalerThatWasSavedDisabledIsMissed() throws IOException {
    GradScaler disabled = GradScaler.builder().enabled(false).build();
    new Checkpoint(run.model, List.of(run.optimizer), disabled)
        .save(file, new Checkpoint.Progress(0, 0, Map.of()));
    assertRefused(Files.readAllBytes(file), "the scaler, which was disabled");
  }

  @Test
  void wrappedKeysLoad() throws IOException {
    Module wrapped = new Module();
    wrapped.register_module("module", new Module()).register_module("_orig_mod", run.model);
    Checkpoint.saveWeights(weights, wrapped);
    Dense plain = new Dense(3, 2);
    Checkpoint.loadWeights(weights, plain);
    assertThat(torch.equal(plain.weight(), run.model.weight())).isTrue();
  }

  @Test
  void foreignFilesAreNamedForWhatTheyAre() throws IOException {
    assertRefused(new byte[0], "is empty");
    assertRefused(Arrays.copyOf(saved, saved.length - 1), "is truncated");
    assertRefused(Arrays.copyOf(saved, 100), "is truncated");
    assertRefused("PK\3\4 and so on".getBytes(StandardCharsets.UTF_8), "amp-parity convert");
    assertRefused(
        new byte[] {(byte) 0x80, 2, (byte) 0x8a, 10, 108, 0, 0, 0, 0, 0}, "amp-parity convert");
    assertRefused(
        "<html>Not found</html>".getBytes(StandardCharsets.UTF_8), "not a safetensors file");
    assertRefused(ByteBuffer.allocate(9).putLong(-1).put((byte) '{').array(), "claims a header");
    String tensor = "{\"w\":{\"dtype\":\"F32\",\"shape\":[%s],\"data_offsets\":[0,%s]}}";
    assertRefused(withHeader(tensor.formatted("4294967296,4294967296", 0), 0), "do not add up");
    assertRefused(withHeader(tensor.formatted(1L << 40, 1L << 42), 4), "is truncated");
    assertRefused(withHeader(tensor.formatted(-1, 4), 4), "malformed");
    assertRefused(withHeader("{\"w\":" + "[".repeat(100_000), 0), "malformed");
  }

  @ParameterizedTest
  @CsvSource({
    "F8_E4M3,1,Float8_e4m3fn",
    "F8_E5M2,1,Float8_e5m2",
    "U16,2,UInt16",
    "U32,4,UInt32",
    "U64,8,UInt64",
    "C64,8,ComplexFloat"
  })
  void whatTheSafetensorsLibraryReadsIsRead(String type, int bytes, ScalarType dtype)
      throws IOException {
    for (String metadata : List.of("null", "{\"crc32\":\"deadbeef\"}")) {
      String json =
          "{\"__metadata__\":%s,\"w\":{\"dtype\":\"%s\",\"shape\":[1],\"data_offsets\":[0,%d]}}";
      Files.write(file, withHeader(json.formatted(metadata, type, bytes), bytes));
      assertThat(Safetensors.read(file).get("w").scalar_type().intern()).isEqualTo(dtype);
    }
  }

  @ParameterizedTest
  @ValueSource(
      strings = {
        "{w:{dtype:U8,shape:[1],data_offsets:[0,1]}}",
        "{'w':{'dtype':'U8','shape':['1'],'data_offsets':[0,1]}}",
        "{'w':{'dtype':'U8','shape':[1],'data_offsets':[0,1,1]}}",
        "{'__metadata__':{'a':1},'w':{'dtype':'U8','shape':[1],'data_offsets':[0,1]}}"
      })
  void whatItRefusesIsRefused(String header) throws IOException {
    assertRefused(withHeader(header.replace('\'', '"'), 1), "malformed");
  }

  @Test
  void aTiedWeightThatIsStoredOnceLoads() throws IOException {
    Safetensors.write(weights, Map.of("a.weight", run.model.weight(), "b.bias", torch.ones(2)));
    Module twice = new Module();
    Dense layer = twice.register_module("a", new Dense(3, 2));
    twice.register_module("b", layer);
    Checkpoint.loadWeights(weights, twice);
    assertThat(torch.equal(layer.weight(), run.model.weight())).isTrue();
  }

  @Test
  void twoThreadsThatSaveToOnePathLeaveOneWholeFile() throws Exception {
    List<Dense> models = List.of(new Dense(300, 300), new Dense(300, 300));
    ExecutorService threads = Executors.newFixedThreadPool(2);
    for (int round = 0; round < 30; round++) {
      List<Callable<Path>> saves = models.stream().map(this::saving).toList();
      for (Future<Path> save : threads.invokeAll(saves)) {
        assertThat(Safetensors.read(save.get())).containsOnlyKeys("weight", "bias");
      }
    }
    threads.shutdown();
  }

  private Callable<Path> saving(Module model) {
    return () -> {
      Checkpoint.saveWeights(weights, model);
      return weights;
    };
  }

  @Test
  void aLinkAndAModeAreKept() throws IOException {
    Set<PosixFilePermission> mine = PosixFilePermissions.fromString("rw-------");
    Files.setPosixFilePermissions(file, mine);
    Path link = Files.createSymbolicLink(folder.resolve("link"), file);
    run.checkpoint.save(link, new Checkpoint.Progress(7, 0, Map.of()));
    assertThat(link).isSymbolicLink();
    assertThat(run.checkpoint.load(file, Map.of()).step()).isEqualTo(7);
    assertThat(Files.getPosixFilePermissions(file)).isEqualTo(mine);
  }

  @Test
  void aRunThatHasTurnedNaNKeepsItsLastGoodCheckpoint() {
    run.model.weight().detach().fill_(new Scalar(Double.NaN));
    assertThatThrownBy(() -> run.checkpoint.save(file, new Checkpoint.Progress(2, 0, Map.of())))
        .hasMessageContainingAll("is kept as it was", "model.weight");
    assertThat(file).hasBinaryContent(saved);
  }

  @Test
  void weightsAndCheckpointsDoNotReplaceEachOther() throws IOException {
    assertThatThrownBy(() -> Checkpoint.saveWeights(file, run.model))
        .isInstanceOf(CheckpointException.class);
    Checkpoint.requireWritable(file);
    assertThat(file).hasBinaryContent(saved);
    Checkpoint.saveWeights(weights, run.model);
    assertThatThrownBy(() -> Checkpoint.requireWritable(weights))
        .hasMessageContaining("is not a checkpoint");
  }

  @ParameterizedTest
  @CsvSource({
    "encoder.layer.0.weight,from_pretrained changes",
    "base_model.model.q.lora_A.weight,PeftModel.from_pretrained"
  })
  void aFileWithOtherNamesGetsAdvice(String name, String advice) throws IOException {
    Safetensors.write(weights, Map.of(name, torch.ones(1)));
    assertThatThrownBy(() -> Checkpoint.loadWeights(weights, run.model))
        .hasMessageContainingAll("unexpected: " + name, advice);
  }

  @ParameterizedTest
  @ValueSource(strings = {"", "module."})
  void aStoredBufferThatTheModelNowComputesIsPassedOver(String wrapper) throws IOException {
    Path exported = Path.of("../../tests/released/version-1/model.safetensors");
    try (ExportedModel model = ExportedModel.load(exported)) {
      Tensor positions = torch.zeros(3);
      model.register_buffer("position_ids", positions);
      model.unsavedBuffers.add("position_ids");
      Checkpoint.saveWeights(weights, model);
      Map<String, Tensor> stored = new HashMap<>(Map.of(wrapper + "position_ids", torch.ones(3)));
      Safetensors.read(weights).forEach((name, tensor) -> stored.put(wrapper + name, tensor));
      Path older = folder.resolve("older");
      Safetensors.write(older, stored);
      Checkpoint.loadWeights(older, model);
      assertThat(positions.any().item_bool()).isFalse();
      stored.put(wrapper + "other_ids", positions);
      Safetensors.write(older, stored);
      assertThatThrownBy(() -> Checkpoint.loadWeights(older, model))
          .hasMessageEndingWith("unexpected: other_ids");
    }
  }

  @Test
  void theFolderOfAnAdapterGetsAdvice() throws IOException {
    Files.writeString(folder.resolve("adapter_config.json"), "{}");
    assertThatThrownBy(() -> Checkpoint.loadWeights(folder, run.model))
        .hasMessageContaining("PeftModel.from_pretrained");
  }

  @Test
  void someFlippedBitsAreCaught() throws IOException {
    flipBits(29);
  }

  @Tag("long")
  @Test
  void everyFlippedBitInTheHeaderAndSomeInTheDataAreCaught() throws IOException {
    flipBits(1);
  }

  private void flipBits(int strideInHeader) throws IOException {
    long headerEnd = 8 + ByteBuffer.wrap(saved).order(ByteOrder.LITTLE_ENDIAN).getLong();
    for (int bit = 0; bit < 8 * saved.length; bit += bit < 8 * headerEnd ? strideInHeader : 101) {
      byte[] flipped = saved.clone();
      flipped[bit / 8] ^= (byte) (1 << bit % 8);
      assertRefused(flipped, " ");
    }
    assertThat(bytesOf(run)).isEqualTo(saved);
  }

  @Test
  void aFuzzedFileLoadsOrIsRefusedAndChangesNothing() throws IOException {
    fuzz(400);
  }

  @Tag("long")
  @Test
  void soDoThousandsOfFuzzedFiles() throws IOException {
    fuzz(Integer.getInteger("fuzz.rounds", 3000));
  }

  /** Each mutant gets a right checksum, so that it reaches the code behind that check. */
  private void fuzz(int rounds) throws IOException {
    Random random = new Random(0);
    int headerEnd = 8 + ByteBuffer.wrap(saved).order(ByteOrder.LITTLE_ENDIAN).getInt();
    byte[] tokens = "0123456789-,[]{}\":eFIU.".getBytes(StandardCharsets.UTF_8);
    int loaded = 0;
    for (int round = 0; round < rounds; round++) {
      byte[] mutant = saved.clone();
      for (int edits = random.nextInt(3); edits >= 0; edits--) {
        int at = random.nextInt(headerEnd + 200);
        mutant[at] =
            at < headerEnd ? tokens[random.nextInt(tokens.length)] : (byte) random.nextInt();
      }
      Files.write(file, mutant);
      long position = Checksum.position(Arrays.copyOfRange(mutant, 8, headerEnd));
      try (FileChannel channel =
          FileChannel.open(file, StandardOpenOption.READ, StandardOpenOption.WRITE)) {
        if (position >= 0) {
          channel.write(StandardCharsets.UTF_8.encode(Checksum.of(channel, position)), position);
        }
      }
      try {
        run.checkpoint.load(file, Map.of());
        loaded++;
        run.checkpoint.load(Files.write(file, saved), Map.of());
      } catch (CheckpointException refused) {
        assertThat(refused).hasMessageContaining(file.toString());
      }
    }
    assertThat(loaded).isBetween(1, rounds / 2);
    assertThat(bytesOf(run)).isEqualTo(saved);
  }
}
