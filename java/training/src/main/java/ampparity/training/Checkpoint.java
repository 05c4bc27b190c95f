package ampparity.training;

import ampparity.amp.GradScaler;
import java.io.IOException;
import java.nio.file.Path;
import java.time.Duration;
import java.util.HashMap;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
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
 * and writes too. A save is atomic. A load checks everything first, and changes nothing if it
 * fails.
 *
 * <pre>{@code
 * Checkpoint checkpoint = new Checkpoint(model, List.of(optimizer), scaler);
 * checkpoint.save(file, new Checkpoint.Progress(step, batchesTaken, Map.of()));
 * Checkpoint.Progress progress = checkpoint.load(file, Map.of());
 * }</pre>
 */
public final class Checkpoint {
  static final String FORMAT = "amp-parity-checkpoint";
  static final String VERSION = "1";
  static final String LABEL = "label.";

  /**
   * How far a run has come.
   *
   * @param step how many iterations are done
   * @param position how many batches have been taken, by all ranks together
   * @param labels what kind of run it is, for {@link #load} to check
   */
  public record Progress(long step, long position, Map<String, String> labels) {}

  private final Module model;
  private final List<ExactOptimizer<?>> optimizers;
  private final GradScaler scaler;
  private final DataParallel ranks;

  /** Of these parts, and of libtorch's default random generator. */
  public Checkpoint(Module model, List<? extends ExactOptimizer<?>> optimizers, GradScaler scaler) {
    this(model, optimizers, scaler, DataParallel.join(Map.of(), Duration.ZERO));
  }

  /**
   * For a data-parallel run. Every rank calls {@link #save}, and each gets its own random state and
   * buffers back. Rank 0 writes the file.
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

  /** Call it after {@code scaler.update()}. */
  public void save(Path file, Progress progress) throws IOException {
    try (PointerScope scope = new PointerScope()) {
      Map<String, Tensor> tensors = new LinkedHashMap<>();
      weightsOf(model).forEach((name, tensor) -> tensors.put("model." + name, tensor));
      for (int i = 0; i < optimizers.size(); i++) {
        add("optimizer." + i + ".", optimizers.get(i), tensors);
      }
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
      tensors.put("progress.step", whole(progress.step()));
      tensors.put("progress.position", whole(progress.position()));
      warnOfSpoiledBuffers(model, file);
      Map<String, Tensor> own = new TreeMap<>();
      buffersOf(model).forEach((name, buffer) -> own.put("model." + name, buffer));
      generatorsOf(model).forEach((name, generator) -> own.put(name, generator.get_state()));
      tensors.putAll(own);
      for (Map.Entry<String, Tensor> named : own.entrySet()) {
        ranks
            .ofTheOthers(named.getValue())
            .forEach((rank, tensor) -> tensors.put("rank." + rank + "." + named.getKey(), tensor));
      }
      Map<String, String> metadata = new HashMap<>(Map.of("format", FORMAT, "version", VERSION));
      progress.labels().forEach((key, value) -> metadata.put(LABEL + key, value));
      if (ranks.rank() == 0) {
        SafetensorsWriter.write(file, tensors, metadata);
      }
    }
  }

  /**
   * Restores all parts. Tensors go to the device of the parameter that they belong to.
   *
   * @param labels those that the file has too must be equal
   * @throws CheckpointException listing all that is missing, unexpected or misshapen
   */
  public Progress load(Path file, Map<String, String> labels) throws IOException {
    try (PointerScope scope = new PointerScope();
        Shards reader = Shards.open(file)) {
      Restoration restoration = new Restoration(file, reader, ranks.rank());
      Progress progress = restoration.ofProgress(labels);
      restoration.ofWeights(weightsOf(model));
      restoration.ofOptimizers(optimizers);
      restoration.ofScaler(scaler);
      restoration.ofGenerators(generatorsOf(model));
      restoration.carryOut();
      return progress;
    }
  }

  /** Writes only the parameters and buffers, under their own names. */
  public static void saveWeights(Path file, Module model) throws IOException {
    try (PointerScope scope = new PointerScope()) {
      warnOfSpoiledBuffers(model, file);
      SafetensorsWriter.write(file, weightsOf(model), Map.of("format", "pt"));
    }
  }

  /**
   * Loads only the parameters and buffers, from a checkpoint, any safetensors file of weights, or
   * an index of shards.
   */
  public static void loadWeights(Path file, Module model) throws IOException {
    try (PointerScope scope = new PointerScope();
        Shards reader = Shards.open(file)) {
      Restoration restoration = new Restoration(file, reader, 0);
      restoration.ofWeights(weightsOf(model));
      restoration.carryOut();
    }
  }

  private static void add(String prefix, ExactOptimizer<?> optimizer, Map<String, Tensor> tensors) {
    for (int group = 0; group < optimizer.groups().size(); group++) {
      tensors.put(prefix + "group." + group + ".lr", real(optimizer.getLearningRate(group)));
    }
    List<Slot> slots = optimizer.slots();
    for (int i = 0; i < slots.size(); i++) {
      String slot = prefix + "state." + i + ".";
      slots.get(i).state().forEach((name, tensor) -> tensors.put(slot + name, tensor));
    }
  }

  /** Python's state dict, borrowed from the current scope. */
  private static Map<String, Tensor> weightsOf(Module model) {
    Map<String, Tensor> weights = NamedTensors.of(model.named_parameters());
    weights.putAll(NamedTensors.of(model.named_buffers()));
    if (model instanceof ExportedModel exported) {
      weights.keySet().removeAll(exported.unsavedBuffers);
    }
    return weights;
  }

  private static Map<String, Tensor> buffersOf(Module model) {
    Set<Long> parameters = new HashSet<>();
    NamedTensors.distinct(model.named_parameters(), parameters);
    Map<String, Tensor> buffers = weightsOf(model);
    buffers.values().removeIf(tensor -> parameters.contains(NamedTensors.identity(tensor)));
    return buffers;
  }

  /** A mask may hold -inf on purpose. */
  private static void warnOfSpoiledBuffers(Module model, Path file) {
    Map<String, Tensor> spoiled = buffersOf(model);
    Scalar infinity = new Scalar(Double.POSITIVE_INFINITY);
    spoiled
        .values()
        .removeIf(
            b ->
                !b.is_floating_point()
                    || b.to_dense().to(ScalarType.Double).lt(infinity).all().item_bool());
    if (!spoiled.isEmpty()) {
      System.getLogger(Checkpoint.class.getName())
          .log(
              System.Logger.Level.WARNING,
              file
                  + " is saved with inf or NaN in "
                  + spoiled.keySet()
                  + ". A skipped step does not undo what an overflow did to a buffer, so keep an"
                  + " earlier checkpoint.");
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

  private static Tensor real(double value) {
    return torch.scalar_tensor(new Scalar(value), as(ScalarType.Double));
  }

  private static Tensor whole(long value) {
    return torch.scalar_tensor(new Scalar(value), as(ScalarType.Long));
  }

  private static TensorOptions as(ScalarType dtype) {
    return new TensorOptions().dtype(new ScalarTypeOptional(dtype));
  }
}
