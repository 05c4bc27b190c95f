package ampparity.training;

import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.bytedeco.pytorch.Tensor;

/**
 * These are the parameters that are known to be equal on all ranks, in the order of their models.
 */
final class SharedParameters implements AutoCloseable {
  private static final class Entry {
    // It keeps a new tensor from taking the address by which this one is known.
    final Tensor handle;
    final long position;
    boolean hasBuffers;
    boolean isAveraged;
    boolean isSparse;

    Entry(Tensor parameter, long position) {
      this.handle = new Tensor(parameter).retainReference();
      this.position = position;
    }
  }

  private final Map<Long, Entry> entries = new HashMap<>();
  private long count;

  List<Tensor> unknownOf(List<Tensor> parameters) {
    return parameters.stream().filter(parameter -> entryOf(parameter) == null).toList();
  }

  /** It also lets go of the models that the program has dropped. */
  void add(List<Tensor> parameters) {
    entries.values().stream()
        .filter(entry -> entry.handle.use_count() == 1)
        .forEach(entry -> entry.handle.close());
    entries.values().removeIf(entry -> entry.handle.isNull());
    for (Tensor parameter : parameters) {
      Entry replaced = entries.put(NamedTensors.identity(parameter), new Entry(parameter, count++));
      if (replaced != null) {
        replaced.handle.close();
      }
    }
  }

  /** An optimizer with several groups has another order. */
  List<Tensor> inOrder(List<Tensor> parameters) {
    return parameters.stream().sorted(Comparator.comparingLong(p -> entryOf(p).position)).toList();
  }

  /** Notes that the model of these parameters has buffers, which are now equal on all ranks. */
  void noteEqualBuffers(List<Tensor> parameters) {
    for (Tensor parameter : parameters) {
      Entry entry = entryOf(parameter);
      entry.hasBuffers = true;
      entry.isAveraged = false;
    }
  }

  /**
   * Tells whether the model of one of them has buffers that were not exchanged since the last step.
   */
  boolean haveStaleBuffers(List<Tensor> parameters) {
    return parameters.stream().map(this::entryOf).anyMatch(e -> e.hasBuffers && e.isAveraged);
  }

  void noteAveraged(List<Tensor> parameters) {
    parameters.forEach(parameter -> entryOf(parameter).isAveraged = true);
  }

  /** Where this rank has no gradient, the last one that it had tells what the others send. */
  boolean hasSparseGradients(Tensor parameter) {
    Entry entry = entryOf(parameter);
    if (parameter.grad().defined()) {
      entry.isSparse = parameter.grad().is_sparse();
    }
    return entry.isSparse;
  }

  @Override
  public void close() {
    entries.values().forEach(entry -> entry.handle.close());
    entries.clear();
  }

  private Entry entryOf(Tensor parameter) {
    return entries.get(NamedTensors.identity(parameter));
  }
}
