package ampparity.workloads;

import ampparity.amp.Autocast;
import ampparity.amp.GradScaler;
import ampparity.training.Batch;
import ampparity.training.Checkpoint;
import ampparity.training.DataParallel;
import ampparity.training.Devices;
import ampparity.training.ExactOptimizer;
import ampparity.training.Gradients;
import ampparity.training.Precision;
import ampparity.training.Prefetcher;
import ampparity.training.ShuffledBatches;
import java.io.IOException;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;

/** The one training loop, as in python_ref/workloads/trainer.py. */
class Trainer implements AutoCloseable {
  /** This has the loss of each phase, and whether the phase was skipped. */
  record Result(List<Double> losses, List<Boolean> skipped) {}

  final Settings settings;
  final Device device;
  final Precision precision;
  final Workload workload;
  final GradScaler scaler;
  final DataParallel ranks;
  private final DeviceType deviceType;
  private final Checkpoint checkpoint;
  private ShuffledBatches source;
  private Prefetcher prefetcher;
  private long step;
  private long position;

  /** The model lives in the caller's scope. */
  Trainer(Settings settings) throws IOException {
    this.settings = settings;
    settings.check();
    if (settings.threads != null) {
      torch.set_num_threads(settings.threads);
    }
    device = Devices.choose(settings.device);
    deviceType = device.type().intern();
    precision = settings.precision == null ? Precision.defaultFor(device) : settings.precision;
    scaler = scalerOf(settings, precision);
    workload = Workload.of(settings, device);
    ranks = DataParallel.join(System.getenv(), Duration.ofSeconds(settings.timeout));
    checkpoint =
        new Checkpoint(
            workload.model(),
            workload.phases().stream().map(Workload.Phase::optimizer).toList(),
            scaler,
            ranks);
    if (settings.weights != null) {
      Checkpoint.loadWeights(settings.weights, workload.model());
    }
    if (settings.resume != null) {
      Checkpoint.Progress progress = checkpoint.load(settings.resume, settings.labels(precision));
      step = progress.step();
      position = progress.position();
    }
    if (step >= settings.lastStep()) {
      throw new IllegalArgumentException(
          settings.resume + " is at step " + step + " already. Give more --steps.");
    }
    if (workload.data() != null) {
      source = new ShuffledBatches(workload.data(), workload.batchSize(), settings.seed);
      source.from(position + ranks.rank(), ranks.size());
      // On the CPU there is no copy to overlap, and handing over costs more than these batches do.
      prefetcher = device.is_cpu() ? null : new Prefetcher(source, device, 2);
    }
  }

  long stepsDone() {
    return step;
  }

  Result step() {
    Result result = new Result(new ArrayList<>(), new ArrayList<>());
    try (PointerScope scope = new PointerScope()) {
      List<List<Tensor>> batches = nextBatches();
      for (Workload.Phase phase : workload.phases()) {
        ExactOptimizer<?> optimizer = phase.optimizer();
        optimizer.zeroGrad();
        ranks.synchronize(phase.module());
        double total = 0;
        for (List<Tensor> batch : batches) {
          Tensor loss;
          try (Autocast region = precision.autocast(deviceType)) {
            loss = phase.loss().apply(batch);
          }
          loss = batches.size() == 1 ? loss : loss.div(new Scalar(batches.size()));
          scaler.scale(loss).backward();
          total += loss.item_double();
        }
        if (ranks.size() > 1) {
          ranks.averageGradients(phase.module().parameters());
        }
        if (settings.clip != null) {
          scaler.unscale(optimizer);
          Gradients.clipNorm(optimizer.parameters(), settings.clip);
        }
        result.losses().add(total);
        result.skipped().add(!scaler.step(optimizer));
      }
      step++;
      position += (long) settings.accumulate * ranks.size();
      scaler.update();
    }
    return result;
  }

  /** Returns the batches of one step, which join its scope. */
  List<List<Tensor>> nextBatches() {
    List<List<Tensor>> batches = new ArrayList<>();
    for (int i = 0; i < settings.accumulate; i++) {
      Batch batch = prefetcher == null ? source.next() : prefetcher.next();
      Devices.requireTogether(workload.phases().get(0).optimizer().parameters().get(0), batch);
      batches.add(List.of(batch.inputs(), batch.labels()));
    }
    return batches;
  }

  /** Writes a checkpoint. Every rank must call it. */
  void save(Path file) throws IOException {
    checkpoint.save(file, new Checkpoint.Progress(step, position, settings.labels(precision)));
  }

  @Override
  public void close() {
    if (prefetcher != null) {
      prefetcher.close();
    }
    if (source != null) {
      source.close();
    }
    ranks.close();
    workload.phases().forEach(phase -> phase.optimizer().close());
    workload.model().close();
  }

  private static GradScaler scalerOf(Settings settings, Precision precision) {
    return GradScaler.builder()
        .enabled(precision.needsScaler())
        .initScale(settings.initScale)
        .growthFactor(settings.growthFactor)
        .backoffFactor(settings.backoffFactor)
        .growthInterval(settings.growthInterval)
        .minScale(settings.minScale == null ? Double.NEGATIVE_INFINITY : settings.minScale)
        .maxConsecutiveSkips(settings.maxSkips == null ? Long.MAX_VALUE : settings.maxSkips)
        .build();
  }
}
