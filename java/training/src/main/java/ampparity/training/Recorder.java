package ampparity.training;

import ampparity.amp.Autocast;
import ampparity.amp.GradScaler;
import ampparity.amp.JavaOptimizer;
import java.io.IOException;
import java.io.Writer;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Optimizer;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * Writes a trace of a training run, which {@code amp-parity compare} holds to Python's. Make it
 * before the first step, and call {@code record} at the end of each.
 *
 * <pre>{@code
 * try (Recorder recorder = new Recorder(file, model, List.of(optimizer), scaler)) {
 *   // In each step, after scaler.update() and before the gradients are cleared:
 *   recorder.record(loss);
 * }
 * }</pre>
 */
public final class Recorder implements AutoCloseable {
  private interface Destination {
    TraceFile open(String header, String start) throws IOException;
  }

  private final Writer out;
  private final Module model;
  private final List<Watched> optimizers;
  private final GradScaler scaler;
  private final Map<String, Summary> inputs = new LinkedHashMap<>();
  private final Map<String, Summary> noted = new LinkedHashMap<>();
  private final OutsideParameters outside = new OutsideParameters();
  private final Set<Long> detailed = new HashSet<>();
  private Detail detail; // of the step that is under way
  private List<Long> regions = regionsOpened();
  private long step;
  private int every = 1;
  private Map<String, Object> unsampled; // the last step, if it lacks the model's tensors

  /**
   * Starts a trace with the model's present weights.
   *
   * @param optimizers each is one of libtorch's, or a {@link JavaOptimizer} such as ours
   * @throws CheckpointException if the path has a file that is no trace, which stays as it is
   */
  public Recorder(Path file, Module model, List<?> optimizers, GradScaler scaler)
      throws IOException {
    this(file, model, optimizers, scaler, 0);
  }

  /**
   * Does the same for a run that resumes. A trace in the file goes on from that step.
   *
   * @param step how many are done already
   * @throws CheckpointException also if the trace has other weights at that step than the model
   */
  public Recorder(Path file, Module model, List<?> optimizers, GradScaler scaler, long step)
      throws IOException {
    this(model, optimizers, scaler, step, (header, start) -> TraceFile.open(file, header, start));
  }

  /** Does the same for any writer, which it then closes. */
  public Recorder(Writer out, Module model, List<?> optimizers, GradScaler scaler, long step)
      throws IOException {
    this(
        model,
        optimizers,
        scaler,
        step,
        (header, start) -> new TraceFile(out.append(header).append(start), null));
  }

  private Recorder(
      Module model, List<?> optimizers, GradScaler scaler, long step, Destination destination)
      throws IOException {
    require(model != null && !model.isNull(), "The model is null or closed. Give a live one.");
    require(optimizers != null, "The optimizers are null. Give a list, which may be empty.");
    require(
        scaler != null,
        "The scaler is null. For a run without one, give GradScaler.builder().enabled(false).build().");
    require(step >= 0, "step must be at least 0, not " + step);
    this.model = model;
    this.scaler = scaler;
    this.optimizers = optimizers.stream().map(Watched::new).toList();
    this.step = step;
    try (PointerScope scope = new PointerScope()) {
      Map<String, Object> start = state();
      findOutsideParameters();
      addWeights(start);
      // The file comes last, so that a wrong argument leaves it as it was.
      TraceFile file = destination.open(TraceFile.textOf(header()), TraceFile.textOf(start));
      out = file.out();
      unsampled = file.unsampled();
    }
    out.flush();
  }

  /**
   * Records the model's tensors only at every so many steps, and at the last one when the recorder
   * is closed. Returns this recorder.
   */
  public Recorder every(int steps) {
    require(steps >= 1, "every must be at least 1, not " + steps);
    every = steps;
    return this;
  }

  /**
   * Records each operator of an {@link ExportedModel} in that step, so that {@code compare} can
   * name one. Steps count from 1. That step takes more time and memory, and has the same bits.
   * Returns this recorder.
   */
  public Recorder detail(long step) {
    require(step >= 1, "Steps count from 1, so there is no step " + step + " to record in detail.");
    detailed.add(step);
    startDetail();
    return this;
  }

  /** Adds inputs to this step, by their position. */
  public void inputs(Tensor... batch) {
    for (Tensor tensor : batch) {
      addInput(Integer.toString(inputs.size()), tensor);
    }
  }

  /** Adds inputs to this step, by their names, in any order. A null value is passed over. */
  public void inputs(Map<String, Tensor> batch) {
    batch.forEach(
        (name, tensor) -> {
          if (tensor != null) {
            addInput(name, tensor);
          }
        });
  }

  /** Each name is counted by itself, so that the order of a map's keys does not matter. */
  private void addInput(String name, Tensor tensor) {
    String free = name;
    for (int times = 2; inputs.containsKey(free); times++) {
      free = name + " #" + times;
    }
    inputs.put(free, Summary.of(tensor));
  }

  /** Adds any tensor to this step. A name that comes again gets a number. */
  public void note(String name, Tensor tensor) {
    noted.put(noted.containsKey(name) ? name + " #" + noted.size() : name, Summary.of(tensor));
  }

  /** Ends the step. Call it after {@code scaler.update()}, before the gradients are cleared. */
  public void record(Tensor loss, Tensor... more) throws IOException {
    List<Double> losses = new ArrayList<>(List.of(loss.item_double()));
    Arrays.stream(more).forEach(other -> losses.add(other.item_double()));
    record(losses);
  }

  /** Does the same with numbers. */
  public void record(double... losses) throws IOException {
    record(Arrays.stream(losses).boxed().toList());
  }

  private void record(List<Double> losses) throws IOException {
    try (PointerScope scope = new PointerScope()) {
      step++;
      Map<String, Object> line = state();
      line.put("losses", losses.stream().map(Summary::number).toList());
      List<Double> rates = new ArrayList<>();
      line.put("skipped", optimizers.stream().map(one -> !one.hasStepped(rates)).toList());
      line.put("rates", rates.stream().map(Summary::number).toList());
      line.put("precision", precisionOfTheStep());
      line.put("inputs", new LinkedHashMap<>(inputs));
      line.put("tensors", new LinkedHashMap<>(noted));
      line.putAll(endDetail());
      unsampled = step % every == 0 ? null : line;
      if (unsampled == null) {
        findOutsideParameters();
        line.put("gradients", gradients());
        addWeights(line);
      }
      write(line);
    }
    inputs.clear();
    noted.clear();
    startDetail();
  }

  /**
   * Writes the last step again with the model's tensors, if it was not sampled. So close the
   * recorder before the model, and before anything else changes the weights.
   */
  @Override
  public void close() throws IOException {
    Map<String, Object> line = unsampled;
    unsampled = null;
    try (out;
        outside;
        PointerScope scope = new PointerScope()) {
      endDetail();
      if (line != null && !model.isNull() && optimizers.stream().noneMatch(Watched::isAhead)) {
        Map<String, Summary> gradients = gradients();
        boolean areCleared = gradients.values().stream().allMatch(g -> g.norm().equals(0.0));
        if (!areCleared) {
          line.put("gradients", gradients);
        }
        addWeights(line);
        write(line);
      }
    }
  }

  private void startDetail() {
    if (detail == null && detailed.contains(step + 1)) {
      detail = new Detail(model);
    }
  }

  private Map<String, Object> endDetail() {
    Detail ended = detail;
    detail = null;
    return ended == null ? Map.of() : Map.of("detail", ended.close());
  }

  private static void require(boolean holds, String otherwise) {
    if (!holds) {
      throw new IllegalArgumentException(otherwise);
    }
  }

  private static Map<String, Object> header() {
    BytePointer config = torch.show_config();
    Map<String, Object> header = new LinkedHashMap<>(Map.of("format", FileKind.TRACE.format));
    header.put("version", 2);
    header.put("libtorch", Libtorch.version());
    header.put("build", Summary.digest(sha -> sha.update(config.getStringBytes())));
    header.put("threads", torch.get_num_threads());
    return header;
  }

  private Map<String, Object> state() {
    Map<String, Object> line = new LinkedHashMap<>(Map.of("step", step));
    line.put("scale", Summary.number(scaler.getScale()));
    line.put("random", Summary.digest(torch.getDefaultCPUGenerator().get_state()));
    return line;
  }

  private void addWeights(Map<String, Object> line) {
    line.put("parameters", summaries(parameters()));
    line.put("buffers", summaries(NamedTensors.buffersOf(model)));
  }

  private void findOutsideParameters() {
    outside.findIn(optimizers.stream().map(watched -> watched.optimizer).toList(), model);
  }

  private Map<String, Tensor> parameters() {
    Map<String, Tensor> named = NamedTensors.parametersOf(model);
    named.putAll(outside.named());
    return named;
  }

  private Map<String, Summary> gradients() {
    Map<String, Tensor> tensors = parameters();
    tensors.replaceAll((name, parameter) -> parameter.grad());
    return summaries(tensors);
  }

  private static Map<String, Summary> summaries(Map<String, Tensor> tensors) {
    tensors.values().removeIf(tensor -> !tensor.defined());
    Map<String, Summary> summaries = new LinkedHashMap<>();
    tensors.forEach((name, tensor) -> summaries.put(name, Summary.of(tensor)));
    return summaries;
  }

  /**
   * Goes by its regions, since binding 2.13 cannot walk the loss's graph. Returns null if it had
   * both kinds.
   */
  private String precisionOfTheStep() {
    List<Long> before = regions;
    regions = regionsOpened();
    boolean half = regions.get(0) > before.get(0);
    if (regions.get(1) > before.get(1)) {
      return half ? null : "bfloat16";
    }
    return half ? "float16" : "float32";
  }

  private static List<Long> regionsOpened() {
    return List.of(
        Autocast.regionsOpened(ScalarType.Half), Autocast.regionsOpened(ScalarType.BFloat16));
  }

  private void write(Map<String, Object> line) throws IOException {
    out.write(TraceFile.textOf(line));
    out.flush(); // so that a killed run leaves all its steps
  }

  private final class Watched {
    private final Object optimizer;
    private long steps;

    Watched(Object optimizer) {
      if (!(optimizer instanceof Optimizer || optimizer instanceof JavaOptimizer)) {
        throw new IllegalArgumentException(
            optimizer + " is no optimizer. Give libtorch's, or a JavaOptimizer.");
      }
      this.optimizer = optimizer;
      steps = optimizer instanceof ExactOptimizer<?> exact ? exact.stepsTaken : 0;
    }

    /** Tells whether it has stepped since the last record. Only ours can tell. */
    boolean isAhead() {
      return optimizer instanceof ExactOptimizer<?> exact && exact.stepsTaken != steps;
    }

    /** Ours say so themselves, which also shows a step that went past the scaler. */
    boolean hasStepped(List<Double> rates) {
      if (optimizer instanceof ExactOptimizer<?> exact) {
        boolean hasStepped = exact.stepsTaken != steps;
        steps = exact.stepsTaken;
        rates.addAll(hasStepped ? exact.lastRates : List.of());
        return hasStepped;
      }
      return optimizer instanceof Optimizer stock
          ? !scaler.wasSkipped(stock)
          : !scaler.wasSkipped((JavaOptimizer) optimizer);
    }
  }
}
