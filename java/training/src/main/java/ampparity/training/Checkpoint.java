package ampparity.training;

import ampparity.amp.GradScaler;
import java.io.IOException;
import java.nio.file.Path;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.TreeMap;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Generator;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.ScalarTypeOptional;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorOptions;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * Saves and loads a training run, as one safetensors file that {@code python_ref.checkpoint} reads
 * and writes too. A save is atomic. It replaces only an earlier save of the same kind, and never a
 * good one with one that has turned to inf or NaN. A load is exact, or it fails and changes
 * nothing. What Java has no use for, such as a scheduler's state, goes into the saves that follow.
 *
 * <pre>{@code
 * Checkpoint checkpoint = new Checkpoint(model, List.of(optimizer), scaler);
 * checkpoint.save(file, new Checkpoint.Progress(step, batchesTaken, Map.of()));
 * Checkpoint.Progress progress = checkpoint.load(file, Map.of());
 * }</pre>
 */
public final class Checkpoint {
  static final String LABEL = "label.";

  /**
   * This is how far a run has come.
   *
   * @param step how many iterations are done
   * @param position how many batches have been taken, by all ranks together
   * @param labels what kind of run it is, for {@link #load} to check
   */
  public record Progress(long step, long position, Map<String, String> labels) {}

  /** This is the process's rank, and how many there are. */
  private record Place(int rank, int size) {}

  private final Module model;
  private final List<ExactOptimizer<?>> optimizers;
  private final GradScaler scaler;
  private final DataParallel ranks;
  private Carried carried = new Carried();

  /**
   * Saves these parts, and libtorch's default random generator. Among several ranks, it saves
   * without the others, and so no other rank can resume from its file.
   */
  public Checkpoint(Module model, List<? extends ExactOptimizer<?>> optimizers, GradScaler scaler) {
    this(model, optimizers, scaler, DataParallel.join(Map.of(), Duration.ZERO));
  }

  /**
   * Makes one for a data-parallel run. Every rank calls {@link #save}, and each gets its own random
   * state and buffers back. Rank 0 writes the file.
   */
  public Checkpoint(
      Module model,
      List<? extends ExactOptimizer<?>> optimizers,
      GradScaler scaler,
      DataParallel ranks) {
    this.ranks = Objects.requireNonNull(ranks, "ranks");
    this.model = Objects.requireNonNull(model, "model");
    this.optimizers = List.copyOf(optimizers);
    this.scaler = Objects.requireNonNull(scaler, "scaler");
  }

  /**
   * Throws now if {@link #save} would refuse this path, so that no work is lost.
   *
   * @throws CheckpointException if it cannot be written, or holds anything but a checkpoint
   */
  public static void requireWritable(Path file) throws CheckpointException {
    new Output(file, FileKind.CHECKPOINT).requireWritable();
  }

  /** Call it after {@code scaler.update()}. */
  public void save(Path file, Progress progress) throws IOException {
    try (PointerScope scope = new PointerScope()) {
      Carried kept = carried();
      Map<String, Tensor> tensors = kept.tensors();
      Weights.of(model).forEach((name, tensor) -> tensors.put("model." + name, tensor));
      SavedOptimizers saved = new SavedOptimizers(optimizers, model);
      saved.addTo(tensors);
      addScaler(tensors);
      tensors.put("progress.step", whole(progress.step()));
      tensors.put("progress.position", whole(progress.position()));
      addWhatEachRankHas(tensors);
      Place place = place();
      Integer onlyRank = place.size() > ranks.size() ? place.rank() : null;
      boolean isOutdated = kept.isOutdatedAt(progress.step());
      Run run = new Run(saved.described(), kept.schedulers(), place.size(), onlyRank, isOutdated);
      Map<String, String> metadata = new HashMap<>(run.asMetadata());
      metadata.put("format", FileKind.CHECKPOINT.format);
      progress.labels().forEach((key, value) -> metadata.put(LABEL + key, value));
      writeOnRankZero(file, tensors, metadata);
    }
  }

  /**
   * Restores all parts, with the options of the optimizers. Tensors go to the device of the
   * parameter that they belong to.
   *
   * @param labels those that the file has too must be equal
   * @throws CheckpointException listing all that would keep the run from going on exactly
   */
  public Progress load(Path file, Map<String, String> labels) throws IOException {
    return load(file, labels, false);
  }

  /**
   * Loads a file that may be from other ranks than the present ones. A rank that the file has
   * nothing for gets the random state and the buffers of the rank that wrote it.
   */
  public Progress loadOnAnyRanks(Path file, Map<String, String> labels) throws IOException {
    return load(file, labels, true);
  }

  /** Writes only the parameters and buffers, under their own names. */
  public static void saveWeights(Path file, Module model) throws IOException {
    try (PointerScope scope = new PointerScope()) {
      SafetensorsWriter.write(file, Weights.of(model), Map.of("format", FileKind.WEIGHTS.format));
    }
  }

  /**
   * Loads only the parameters and buffers, from a checkpoint, any safetensors file of weights, or
   * an index of shards.
   */
  public static void loadWeights(Path file, Module model) throws IOException {
    Weights.requireNoAdapter(file);
    try (PointerScope scope = new PointerScope();
        Shards reader = Shards.open(file)) {
      Plan plan = new Plan(file, reader, 0);
      Weights.plan(plan, model, false);
      plan.carryOut();
    }
  }

  private Progress load(Path file, Map<String, String> labels, boolean onAnyRanks)
      throws IOException {
    Place place = place();
    try (PointerScope scope = new PointerScope();
        Shards reader = Shards.open(file)) {
      Plan plan = new Plan(file, reader, place.rank());
      Progress progress = Restoration.planProgress(plan, labels);
      if (!onAnyRanks) {
        Restoration.requireTheSameRanks(plan, place.rank(), place.size());
      }
      Weights.plan(plan, model, true);
      new SavedOptimizers(optimizers, model).plan(plan);
      Restoration.planScaler(plan, scaler);
      Map<String, Generator> generators = generatorsOf(model);
      Restoration.planGenerators(plan, generators);
      Carried rest =
          new Carried(plan, optimizers, progress.step(), generators.keySet(), place.size());
      plan.carryOut();
      carried = rest;
      optimizers.forEach(optimizer -> optimizer.carried = rest);
      return progress;
    }
  }

  /** The others wait for the outcome, so that none takes a refused save for done. */
  private void writeOnRankZero(Path file, Map<String, Tensor> tensors, Map<String, String> metadata)
      throws IOException {
    boolean hasFailed = true;
    try {
      if (ranks.rank() == 0) {
        SafetensorsWriter.write(file, tensors, metadata);
      }
      hasFailed = false;
    } finally {
      hasFailed = ranks.anySays(hasFailed);
    }
    if (hasFailed) {
      throw new CheckpointException(file, "was not written. The error of rank 0 says why.");
    }
  }

  /** The optimizers have it too, since a program may load with one object and save with another. */
  private Carried carried() {
    return optimizers.stream()
        .map(optimizer -> optimizer.carried)
        .filter(kept -> kept.isFor(optimizers))
        .findFirst()
        .orElse(carried);
  }

  /** The process may be one of several that has not joined the others yet. */
  private Place place() {
    Optional<DataParallel> group = ranks.size() > 1 ? Optional.of(ranks) : DataParallel.joined();
    if (group.isPresent()) {
      return new Place(group.get().rank(), group.get().size());
    }
    String rank = System.getenv().getOrDefault("RANK", "");
    String size = System.getenv().getOrDefault("WORLD_SIZE", "");
    return rank.matches("\\d{1,9}") && size.matches("\\d{1,9}")
        ? new Place(Integer.parseInt(rank), Integer.parseInt(size))
        : new Place(0, 1);
  }

  private void addScaler(Map<String, Tensor> tensors) {
    if (scaler.isEnabled()) {
      GradScaler.State state = scaler.state();
      tensors.put("scaler.scale", real(state.scale()));
      tensors.put("scaler.growth_factor", real(state.growthFactor()));
      tensors.put("scaler.backoff_factor", real(state.backoffFactor()));
      tensors.put("scaler.growth_interval", whole(state.growthInterval()));
      tensors.put("scaler._growth_tracker", whole(state.growthTracker()));
      tensors.put("skips.total", whole(scaler.skips().total()));
      tensors.put("skips.consecutive", whole(scaler.skips().consecutive()));
    }
  }

  /** Python's ranks make the same exchanges, in the same order. */
  private void addWhatEachRankHas(Map<String, Tensor> tensors) {
    Map<String, Tensor> own = new TreeMap<>();
    Weights.buffersOf(model).forEach((name, buffer) -> own.put("model." + name, buffer));
    generatorsOf(model).forEach((name, generator) -> own.put(name, generator.get_state()));
    tensors.putAll(own);
    for (Map.Entry<String, Tensor> named : own.entrySet()) {
      ranks
          .ofTheOthers(named.getValue())
          .forEach((rank, tensor) -> tensors.put("rank." + rank + "." + named.getKey(), tensor));
    }
  }

  private static Map<String, Generator> generatorsOf(Module model) {
    Map<String, Generator> generators =
        new TreeMap<>(Map.of("random.cpu", torch.getDefaultCPUGenerator()));
    TensorVector parameters = model.parameters();
    if (!parameters.empty() && parameters.get(0).is_cuda()) {
      generators.put(
          "random.cuda", torch.globalContext().defaultGenerator(parameters.get(0).device()));
    }
    return generators;
  }

  static Tensor real(double value) {
    return torch.scalar_tensor(new Scalar(value), as(ScalarType.Double));
  }

  private static Tensor whole(long value) {
    return torch.scalar_tensor(new Scalar(value), as(ScalarType.Long));
  }

  private static TensorOptions as(ScalarType dtype) {
    return new TensorOptions().dtype(new ScalarTypeOptional(dtype));
  }
}
