package ampparity.training;

import ampparity.training.SafetensorsReader.Entry;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.bytedeco.pytorch.MemoryFormatOptional;
import org.bytedeco.pytorch.ScalarTypeOptional;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorOptions;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * This is what a loaded checkpoint had that Java has no use for, such as the state of Python's
 * schedulers. The saves that follow write it again. It is kept on the heap, so nothing has to be
 * closed.
 */
final class Carried {
  private static final String EXTRAS = "__python__";
  private static final Pattern KEY =
      Pattern.compile("(?:rank\\.(\\d{1,9})\\.)?(.*)", Pattern.DOTALL);
  private static final List<String> CONSUMED = List.of("model.", "optimizer.", "progress.");

  private final Map<String, Kept> kept = new HashMap<>();
  private List<String> schedulers = List.of();
  private List<ExactOptimizer<?>> optimizers = List.of();
  private boolean wasOutdated;
  private long step;
  private long stepsTaken;

  /** A run that has loaded nothing carries nothing. */
  Carried() {}

  /** Reads all but Java's own parts, and the parts of ranks that are there no more. */
  Carried(Plan plan, List<ExactOptimizer<?>> optimizers, long step, Set<String> random, int ranks)
      throws IOException {
    for (Map.Entry<String, Entry> named : plan.reader.entries().entrySet()) {
      Matcher key = KEY.matcher(named.getKey());
      if (key.matches()
          && (key.group(1) == null || Integer.parseInt(key.group(1)) < ranks)
          && CONSUMED.stream().noneMatch(key.group(2)::startsWith)
          && !random.contains(key.group(2))) {
        kept.put(named.getKey(), Kept.of(plan.reader.read(named.getValue())));
      }
    }
    this.optimizers = optimizers;
    this.step = step;
    schedulers = plan.run.schedulers();
    wasOutdated = plan.run.pythonIsOutdated();
    stepsTaken = stepsTakenNow();
  }

  /** Python's extras name the optimizers by their place, and so hold only for the same list. */
  boolean isFor(List<ExactOptimizer<?>> saving) {
    return optimizers.equals(saving);
  }

  /** They join the current scope. */
  Map<String, Tensor> tensors() {
    Map<String, Tensor> tensors = new HashMap<>();
    kept.forEach((key, one) -> tensors.put(key, one.tensor()));
    return tensors;
  }

  List<String> schedulers() {
    return schedulers;
  }

  /** Tells whether the run has moved on since Python wrote its extras. */
  boolean isOutdatedAt(long presentStep) {
    return kept.containsKey(EXTRAS)
        && (wasOutdated || presentStep != step || stepsTakenNow() != stepsTaken);
  }

  private long stepsTakenNow() {
    return optimizers.stream().mapToLong(optimizer -> optimizer.stepsTaken).sum();
  }

  private record Kept(ScalarType dtype, List<Long> shape, List<ByteBuffer> pieces) {
    static Kept of(Tensor tensor) {
      return new Kept(
          tensor.scalar_type().intern(),
          Arrays.stream(tensor.shape()).boxed().toList(),
          TensorBytes.of(tensor).stream()
              .map(piece -> ByteBuffer.allocate(piece.remaining()).put(piece).flip())
              .toList());
    }

    Tensor tensor() {
      long[] sizes = shape.isEmpty() ? new long[] {1} : shape.stream().mapToLong(n -> n).toArray();
      TensorOptions options = new TensorOptions().dtype(new ScalarTypeOptional(dtype));
      Tensor tensor = torch.empty(sizes, options, new MemoryFormatOptional());
      List<ByteBuffer> targets = TensorBytes.of(tensor);
      for (int i = 0; i < targets.size(); i++) {
        targets.get(i).put(pieces.get(i).duplicate());
      }
      return shape.isEmpty() ? tensor.squeeze() : tensor;
    }
  }
}
