package ampparity.benchmarks;

import ampparity.amp.Autocast;
import ampparity.amp.GradScaler;
import ampparity.training.Adam;
import ampparity.training.Batch;
import ampparity.training.Checkpoint;
import ampparity.training.Dense;
import ampparity.training.Gradients;
import ampparity.training.Prefetcher;
import ampparity.training.ShuffledBatches;
import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.Optimizer;
import org.bytedeco.pytorch.SGD;
import org.bytedeco.pytorch.SGDOptions;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * {@code Soak scaler|training|no-scope|kept-graph STEPS FOLDER}: runs that many steps after a
 * warm-up of a fifth as many, and prints what grew. The last two kinds are controls, and leak on
 * purpose.
 */
public final class Soak {
  private final String kind;
  private final Dense model = new Dense(8, 2);
  private final Adam adam = new Adam(model.parameters(), 1e-3);
  private final Optimizer stock = new SGD(model.parameters(), new SGDOptions(1e-3));
  private final GradScaler scaler = GradScaler.builder().growthInterval(5).minScale(1).build();
  private final Checkpoint checkpoint = new Checkpoint(model, List.of(adam), scaler);
  private final Tensor keptLosses = torch.zeros(1);
  private final Path file;
  private Prefetcher batches;

  private Soak(String kind, Path folder) {
    this.kind = kind;
    file = folder.resolve("soak.safetensors");
  }

  public static void main(String[] arguments) throws IOException {
    torch.set_num_threads(1);
    try (PointerScope setUp = new PointerScope()) {
      Soak soak = new Soak(arguments[0], Path.of(arguments[2]));
      Batch data = new Batch(torch.randn(100, 8), torch.randn(100, 2));
      try (ShuffledBatches source = new ShuffledBatches(data, 16, 0)) {
        long steps = Long.parseLong(arguments[1]);
        soak.run(source, steps / 5);
        long pointers = Pointer.totalCount();
        long bytes = Pointer.physicalBytes();
        soak.run(source, steps);
        System.out.printf(
            Locale.ROOT,
            "{\"pointers\": %d, \"bytes_a_step\": %.2f, \"skips\": %d}%n",
            Pointer.totalCount() - pointers,
            (Pointer.physicalBytes() - bytes) / (double) steps,
            soak.scaler.skips().total());
      }
    }
  }

  /**
   * The prefetcher is closed early at the end, so that the count is read with nothing in flight.
   */
  private void run(ShuffledBatches source, long steps) throws IOException {
    try (Prefetcher prefetcher = newPrefetcher(source)) {
      batches = prefetcher;
      for (long step = 1; step <= steps; step++) {
        try (PointerScope scope = kind.equals("no-scope") ? null : new PointerScope()) {
          if (kind.equals("scaler")) {
            scalerStep(step);
          } else {
            trainingStep(step);
          }
        }
        if (step % (steps / 20) == 0) {
          System.gc();
          checkpoint.save(file, new Checkpoint.Progress(step, step, Map.of()));
          checkpoint.load(file, Map.of());
        }
      }
    }
  }

  private static Prefetcher newPrefetcher(ShuffledBatches source) {
    try (Device cpu = new Device("cpu")) {
      return new Prefetcher(source, cpu, 4);
    }
  }

  private void scalerStep(long step) {
    Tensor gradient = scaler.scale(torch.ones(2)).mul(new Scalar(step % 7 == 0 ? Double.NaN : 0));
    model.bias().mutable_grad().put(gradient);
    scaler.step(stock);
    misbehave(step, () -> scaler.step(stock));
    scaler.update();
  }

  private void trainingStep(long step) {
    Batch batch = batches.next();
    adam.zeroGrad();
    Tensor loss;
    try (Autocast outer = Autocast.enable(DeviceType.CPU, ScalarType.Half)) {
      Tensor outputs = model.forward(batch.inputs());
      try (Autocast inner = Autocast.disable(DeviceType.CPU)) {
        loss = torch.mse_loss(outputs.to(ScalarType.Float), batch.labels());
      }
    }
    if (kind.equals("kept-graph")) {
      keptLosses.add_(loss); // only C++ holds this, so the count of pointers cannot see it
    }
    scaler.scale(loss).backward();
    scaler.unscale(adam);
    Gradients.clipNorm(adam.parameters(), 1);
    misbehave(step, () -> model.forward(batch.labels()));
    scaler.step(adam);
    scaler.update();
  }

  /** Now and then, an exception leaves a region: one of ours, or one of libtorch's. */
  private static void misbehave(long step, Runnable misuse) {
    if (step % 50 == 0) {
      try (Autocast region = Autocast.enable(DeviceType.CPU)) {
        misuse.run();
      } catch (RuntimeException expected) {
        return;
      }
      throw new AssertionError("The misuse was not rejected.");
    }
  }
}
