package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import ampparity.amp.GradScaler;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.Callable;
import java.util.concurrent.CyclicBarrier;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import java.util.function.Function;
import java.util.function.UnaryOperator;
import java.util.stream.IntStream;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;

/** A resumed run is the run that never stopped, or else the load is refused with the difference. */
class ResumingTest {
  private static final int STEPS = 6;
  private static final Checkpoint.Progress START = new Checkpoint.Progress(0, 0, Map.of());

  private final PointerScope scope = new PointerScope();
  private Path file;
  @TempDir Path folder;

  /** Its two weights have one shape, and its third parameter belongs to the loss. */
  private static final class Training {
    final Dense model = new Dense(1, 1);
    final Tensor other = model.register_parameter("other", torch.randn(1, 1));
    final Tensor temperature = torch.randn(1).set_requires_grad(true);
    final GradScaler scaler = GradScaler.builder().enabled(false).build();
    final ExactOptimizer<?> optimizer;

    Training(Function<TensorVector, ExactOptimizer<?>> kind) {
      optimizer = kind.apply(new TensorVector(model.weight(), other, temperature));
    }

    Training() {
      this(parameters -> new Adam(parameters, 0.1));
    }

    Checkpoint checkpoint() {
      return new Checkpoint(model, List.of(optimizer), scaler);
    }

    List<Float> train(long steps) {
      for (long step = 0; step < steps; step++) {
        optimizer.zeroGrad();
        model.forward(torch.randn(1, 1)).add(other).mul(temperature).square().sum().backward();
        optimizer.step();
        optimizer.setLearningRate(0, optimizer.getLearningRate(0) * 0.9);
      }
      return List.of(model.weight().item_float(), other.item_float(), temperature.item_float());
    }
  }

  private interface Rank {
    void run(DataParallel ranks) throws IOException;
  }

  @BeforeEach
  void choosePath() {
    file = folder.resolve("run");
  }

  @AfterEach
  void closeScope() {
    scope.close();
  }

  @Test
  void aModelOfAnotherDtypeTakesTheWeightsButNotTheRun() throws IOException {
    new Training().checkpoint().save(file, START);
    Training wider = new Training();
    wider.model.to(torch.ScalarType.Double, false);
    assertThatThrownBy(() -> wider.checkpoint().load(file, Map.of()))
        .hasMessageContaining("weight was F32, not F64");
    Checkpoint.loadWeights(file, wider.model);
  }

  /** The class goes by the first seed, and the options by the second. */
  private static Training drawn(int kind, int seed) {
    Random random = new Random(31L * seed + 17);
    torch.manual_seed(seed);
    double rate = random.nextDouble() / 10;
    double decay = random.nextDouble() / 10;
    double momentum = random.nextInt(3) * 0.4;
    boolean flag = random.nextInt(4) == 0;
    Adam.Options adam = new Adam.Options(momentum, 1 - decay, rate, decay, kind % 2 == 0, flag);
    Adam.Options tensors = adam.withBetas(torch.rand(1), torch.rand(1));
    return new Training(
        parameters ->
            switch (kind % 5) {
              case 0 -> new Sgd(parameters, rate, new Sgd.Options(momentum, rate, decay, false));
              case 1 ->
                  new RmsProp(
                      parameters, rate, new RmsProp.Options(0.9, rate, decay, momentum, flag));
              case 2 -> Adam.fused(parameters, rate, adam);
              default -> new Adam(parameters, rate, random.nextInt(3) == 0 ? tensors : adam);
            });
  }

  private void assertRefused(Training training, String words) {
    List<Float> before = training.train(0);
    assertThatThrownBy(() -> training.checkpoint().load(file, Map.of()))
        .isInstanceOf(CheckpointException.class)
        .hasMessageContaining(words);
    assertThat(training.train(0)).isEqualTo(before);
  }

  private Map<String, String> metadata() throws IOException {
    try (SafetensorsReader reader = SafetensorsReader.open(file)) {
      return new HashMap<>(reader.metadata());
    }
  }

  private void editRun(UnaryOperator<String> edit) throws IOException {
    Map<String, String> metadata = metadata();
    metadata.compute("run", (key, run) -> edit.apply(run));
    SafetensorsWriter.write(file, Safetensors.read(file), metadata);
  }

  private void onTwoRanks(Rank rank) throws Exception {
    Path store = Files.createTempDirectory(folder, "ranks").resolve("store");
    CyclicBarrier joined = new CyclicBarrier(2);
    ExecutorService threads = Executors.newFixedThreadPool(2);
    try {
      List<Callable<Integer>> both =
          IntStream.range(0, 2).mapToObj(number -> joining(number, store, joined, rank)).toList();
      for (Future<Integer> result : threads.invokeAll(both)) {
        result.get();
      }
    } finally {
      threads.shutdown();
    }
  }

  private static Callable<Integer> joining(
      int number, Path store, CyclicBarrier joined, Rank rank) {
    Map<String, String> environment =
        Map.of(
            "RANK",
            Integer.toString(number),
            "WORLD_SIZE",
            "2",
            "AMP_PARITY_STORE",
            store.toString(),
            "GLOO_SOCKET_IFNAME",
            "lo");
    return () -> {
      try (PointerScope own = new PointerScope();
          DataParallel ranks = DataParallel.join(environment, Duration.ofSeconds(60))) {
        // A rank that exchanges nothing could close while the other is still connecting.
        joined.await(60, TimeUnit.SECONDS);
        rank.run(ranks);
        return number;
      }
    };
  }

  @Test
  void anyRunResumesExactlyIntoAnOptimizerWithOtherOptions() throws IOException {
    for (int seed = 0; seed < 40; seed++) {
      int stop = seed % (STEPS + 1);
      List<Float> whole = drawn(seed, seed).train(STEPS);
      Training first = drawn(seed, seed);
      first.train(stop);
      first.checkpoint().save(file, new Checkpoint.Progress(stop, 0, Map.of()));
      assertThat(drawn(seed, seed + 1).train(STEPS - stop)).isNotEqualTo(whole);
      Training second = drawn(seed, seed + 1);
      long done = second.checkpoint().load(file, Map.of()).step();
      assertThat(second.train(STEPS - done)).as("seed %d", seed).isEqualTo(whole);
    }
  }

  @Test
  void aSparseVelocityResumesExactlyAndMustLieInsideItsParameter() throws IOException {
    Module model = new Module();
    Tensor table = torch.randn(5, 40);
    model.register_parameter("table", table);
    try (Sgd sgd = new Sgd(model.parameters(), 0.1, Sgd.Options.defaults().withMomentum(0.9))) {
      Checkpoint checkpoint = new Checkpoint(model, List.of(sgd), new Training().scaler);
      trainSparsely(table, sgd);
      checkpoint.save(file, START);
      Tensor whole = trainSparsely(table, sgd);
      checkpoint.load(file, Map.of());
      assertThat(trainSparsely(table, sgd).equal(whole)).isTrue();
      Map<String, Tensor> tensors = Safetensors.read(file);
      tensors.get("optimizer.0.state.0.momentum_buffer.indices").fill_(new Scalar(5));
      SafetensorsWriter.write(file, tensors, metadata());
      assertThatThrownBy(() -> checkpoint.load(file, Map.of())).hasMessageContaining("misshapen");
    }
  }

  private static Tensor trainSparsely(Tensor table, Sgd sgd) {
    for (int step = 0; step < 3; step++) {
      sgd.zeroGrad();
      Tensor rows = torch.rand(6).mul(new Scalar(5)).to(torch.ScalarType.Long);
      torch.embedding(table, rows, -1, false, true).square().sum().backward();
      sgd.step();
    }
    return table.detach().clone();
  }

  @Test
  void anotherClassOrKernelIsRefused() throws IOException {
    new Training(parameters -> new Sgd(parameters, 0.1)).checkpoint().save(file, START);
    assertRefused(new Training(), "was a torch.optim.SGD, not a torch.optim.Adam");
    new Training().checkpoint().save(file, START);
    assertRefused(
        new Training(parameters -> new Adam(parameters, 0.1, Adam.Options.adamW())),
        "was a torch.optim.Adam, not a torch.optim.AdamW");
    assertRefused(
        new Training(parameters -> Adam.fused(parameters, 0.1, Adam.Options.adam())),
        "had fused=False, not True");
  }

  @Test
  void anotherOrderOfParametersIsRefused() throws IOException {
    new Training().checkpoint().save(file, START);
    assertRefused(
        new Training(all -> new Adam(new TensorVector(all.get(1), all.get(0), all.get(2)), 0.1)),
        "in another order: weight where this one has other");
    assertRefused(
        new Training(all -> new Adam(new TensorVector(all.get(0), all.get(1)), 0.1)),
        "had 3 parameters in group 0, not 2");
  }

  @ParameterizedTest
  @ValueSource(
      strings = {
        "",
        "null",
        "[]",
        "{ranks:1}",
        "{'ranks':1.5}",
        "{'optimizers':[null]}",
        "{'optimizers':[{'groups':[{'options':3}]}]}"
      })
  void aMalformedDescriptionIsRefused(String run) throws IOException {
    new Training().checkpoint().save(file, START);
    editRun(unused -> run.replace('\'', '"'));
    assertRefused(new Training(), "describes its run wrongly");
  }

  @ParameterizedTest
  @CsvSource(
      delimiter = '|',
      textBlock =
          """
          "eps":1.0E-8  | "eps":"small"    | as its eps
          "eps":1.0E-8  | "eps":-1         | out of range
          [0.9,0.999]   | [0.9]            | no pair
          [0.9,0.999]   | [0.9,{"value":1}] | as its betas
          "amsgrad"     | "other"          | of another kind
          """)
  void aMalformedOptionIsRefused(String good, String bad, String words) throws IOException {
    new Training().checkpoint().save(file, START);
    editRun(run -> run.replace(good, bad));
    assertRefused(new Training(), words);
  }

  @Test
  void aSaveThatRankZeroIsRefusedFailsOnEveryRank() throws Exception {
    Files.writeString(file, "years of work");
    onTwoRanks(
        ranks -> {
          Training training = new Training();
          Checkpoint checkpoint =
              new Checkpoint(training.model, List.of(training.optimizer), training.scaler, ranks);
          assertThatThrownBy(() -> checkpoint.save(file, START))
              .hasMessageContaining(ranks.rank() == 0 ? "would be lost" : "rank 0 says why");
          checkpoint.save(folder.resolve("free"), START);
          assertThat(folder.resolve("free")).exists();
        });
  }

  @Test
  void aRankResumesOnlyFromAFileThatHasItsRandomState() throws Exception {
    onTwoRanks(
        ranks -> new Training().checkpoint().save(folder.resolve("of" + ranks.rank()), START));
    onTwoRanks(
        ranks -> {
          Checkpoint checkpoint = new Training().checkpoint();
          checkpoint.load(folder.resolve("of" + ranks.rank()), Map.of());
          Path others = folder.resolve("of" + (1 - ranks.rank()));
          assertThatThrownBy(() -> checkpoint.load(others, Map.of()))
              .hasMessageContaining("the random state of rank " + ranks.rank());
          checkpoint.loadOnAnyRanks(others, Map.of());
        });
  }

  @Test
  void eachRankGetsItsOwnBuffersWithEitherConstructorAndOtherRanksMustBeAskedFor()
      throws Exception {
    onTwoRanks(
        ranks -> {
          Training training = new Training();
          training.model.register_buffer("own", torch.ones(1).mul(new Scalar(ranks.rank())));
          new Checkpoint(training.model, List.of(training.optimizer), training.scaler, ranks)
              .save(file, START);
        });
    onTwoRanks(
        ranks -> {
          Training training = new Training();
          Tensor own = training.model.register_buffer("own", torch.randn(1));
          training.checkpoint().load(file, Map.of());
          assertThat(own.item_float()).isEqualTo((float) ranks.rank());
        });
    Training alone = new Training();
    alone.model.register_buffer("own", torch.randn(1));
    assertRefused(alone, "the number of ranks was 2, not 1");
    alone.checkpoint().loadOnAnyRanks(file, Map.of());
    alone.checkpoint().save(file, START);
    assertThat(Safetensors.read(file).keySet()).noneMatch(key -> key.startsWith("rank."));
  }
}
