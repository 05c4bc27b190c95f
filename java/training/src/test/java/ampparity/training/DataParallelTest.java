package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;

import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.FutureTask;
import java.util.concurrent.Phaser;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Two threads are the ranks. tests/java/test_ddp.py holds the bits to torch's. */
class DataParallelTest {
  @TempDir Path folder;

  private static final class Pair extends Module {
    final Tensor first;
    final Tensor second;

    Pair(int length, int value) {
      first = torch.full(new long[] {length, 1}, new Scalar(1f * value));
      second = first.clone();
      register_parameter("first", first);
      register_parameter("second", second);
    }

    Pair withBuffer() {
      register_buffer("buffer", first.detach().clone());
      return this;
    }
  }

  @Test
  void ranksThatStartApartAndNeverSynchronizeAreAllRefused() throws Exception {
    onTwoRanks(
        ranks -> {
          Pair model = new Pair(2, ranks.rank());
          model.first.sum().backward();
          assertThatIllegalStateException()
              .isThrownBy(() -> ranks.averageGradients(model.parameters()))
              .withMessageContainingAll("different weights", "ranks.synchronize(model)");
          ranks.synchronize(model);
          ranks.averageGradients(model.parameters());
          assertThat(model.second.sum().item_float()).isZero();
        });
  }

  @Test
  void aGradientOfOneRankIsNotAddedToAnotherParameters() throws Exception {
    onTwoRanks(
        ranks -> {
          Pair model = new Pair(1, 1);
          (ranks.rank() == 0 ? model.first : model.second.mul(new Scalar(10))).sum().backward();
          ranks.averageGradients(model.parameters());
          assertThat(model.first.grad().item_float()).isEqualTo(0.5f);
          assertThat(model.second.grad().item_float()).isEqualTo(5f);
        });
  }

  @Test
  void aRankMayLackASparseGradientThatItHasHadBefore() throws Exception {
    onTwoRanks(
        ranks -> {
          Pair model = new Pair(2, 1);
          for (int step = 0; step < 2; step++) {
            model.zero_grad(true);
            if (step == 0 || ranks.rank() == 0) {
              torch.embedding(model.first, Tensor.create(1L), -1, false, true).sum().backward();
            }
            ranks.averageGradients(model.parameters());
          }
          assertThat(model.first.grad().is_sparse()).isTrue();
          assertThat(model.first.grad().to_dense().select(0, 1).item_float()).isEqualTo(0.5f);
          assertThat(model.second.grad().defined()).isFalse();
        });
  }

  @Test
  void aStepWithoutSynchronizeIsRefusedIfThereAreBuffers() throws Exception {
    onTwoRanks(
        ranks -> {
          Pair plain = new Pair(2, 1);
          Pair buffered = new Pair(2, 1).withBuffer();
          for (Pair model : List.of(plain, buffered)) {
            ranks.synchronize(model);
            ranks.averageGradients(model.parameters());
          }
          ranks.averageGradients(plain.parameters());
          assertThatIllegalStateException()
              .isThrownBy(() -> ranks.averageGradients(buffered.parameters()))
              .withMessageContainingAll("buffers", "at the start of each step");
        });
  }

  @Test
  void modelsOfOtherShapesAreRefused() throws Exception {
    onTwoRanks(
        ranks ->
            assertThatIllegalStateException()
                .isThrownBy(() -> ranks.synchronize(new Pair(2 + ranks.rank(), 1)))
                .withMessageContaining(ranks.rank() == 0 ? "lost" : "Build the same model"));
  }

  @Test
  void eachNewModelIsSynchronizedAndNoPointersPileUp() throws Exception {
    Phaser together = new Phaser(2);
    onTwoRanks(
        ranks -> {
          List<Long> counts = new ArrayList<>();
          for (int run = 0; run < 8; run++) {
            try (PointerScope scope = new PointerScope()) {
              Pair model = new Pair(1, run + ranks.rank()).withBuffer();
              ranks.synchronize(model);
              model.first.sum().backward();
              ranks.averageGradients(model.parameters());
              assertThat(model.first.item_float()).isEqualTo(run);
            }
            together.arriveAndAwaitAdvance();
            counts.add(Pointer.totalCount());
            together.arriveAndAwaitAdvance();
          }
          assertThat(counts.get(7)).isLessThanOrEqualTo(counts.get(2));
        });
  }

  private void onTwoRanks(Consumer<DataParallel> body) throws Exception {
    List<FutureTask<?>> tasks = new ArrayList<>();
    for (String rank : List.of("0", "1")) {
      Map<String, String> environment =
          Map.of(
              "WORLD_SIZE",
              "2",
              "RANK",
              rank,
              "AMP_PARITY_STORE",
              folder.resolve("store").toString(),
              "GLOO_SOCKET_IFNAME",
              System.getProperty("os.name").startsWith("Mac") ? "lo0" : "lo");
      FutureTask<?> task = new FutureTask<>(() -> asOneRank(environment, body), null);
      new Thread(task).start();
      tasks.add(task);
    }
    for (FutureTask<?> task : tasks) {
      task.get(2, TimeUnit.MINUTES);
    }
  }

  private static void asOneRank(Map<String, String> environment, Consumer<DataParallel> body) {
    try (PointerScope scope = new PointerScope();
        DataParallel ranks = DataParallel.join(environment, Duration.ofSeconds(30))) {
      assertThat(DataParallel.joined()).containsSame(ranks);
      body.accept(ranks);
    }
    assertThat(DataParallel.joined()).isEmpty();
  }
}
