package ampparity.training;

import ampparity.amp.JavaOptimizer;
import java.lang.ref.Reference;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Objects;
import java.util.Set;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.NoGradGuard;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;

/**
 * This is an optimizer that does Python's operations in Python's order, and so gets its bits; and
 * whose state a {@link Checkpoint} can read. It outlives any {@code PointerScope}, until it is
 * closed.
 *
 * <p>Python's order is that of its default on the CPU, which is {@code foreach=False} elsewhere.
 *
 * @param <O> the options of one parameter group
 */
public abstract sealed class ExactOptimizer<O> implements JavaOptimizer, AutoCloseable
    permits Adam, RmsProp, Sgd {
  static final class Group<O> {
    final List<Slot> slots = new ArrayList<>();
    O options;
    double learningRate;
    // From a checkpoint, and for the next: those that only Python knows, such as initial_lr.
    PythonOptions carriedOptions = new PythonOptions();

    private Group(double learningRate, O options) {
      this.learningRate = learningRate;
      this.options = options;
    }
  }

  private final List<Group<O>> groups = new ArrayList<>();
  private final Set<Long> held = new HashSet<>();
  private final TensorVector parameters;
  // For a Recorder.
  long stepsTaken;
  List<Double> lastRates = List.of();
  // For a Checkpoint.
  Carried carried = new Carried();

  ExactOptimizer() {
    try (PointerScope scope = new PointerScope()) {
      parameters = new OwnedTensors(List.of()).retainReference();
    }
  }

  /**
   * Adds a parameter group. The optimizer keeps handles of its own, so the vector may be closed.
   *
   * @throws IllegalArgumentException if an earlier group has one of the parameters
   */
  public final void addGroup(TensorVector added, double learningRate, O options) {
    requireOpen();
    requireNotNegative("The learning rate", learningRate);
    Group<O> group = new Group<>(learningRate, Objects.requireNonNull(options, "options"));
    requireUsable(options);
    try (PointerScope scope = new PointerScope()) {
      List<Tensor> tensors = NamedTensors.distinct(added);
      for (Tensor tensor : tensors) {
        if (held.contains(NamedTensors.identity(tensor))) {
          throw new IllegalArgumentException("A parameter is in two groups. Give each only once.");
        }
        if (tensor.is_complex() && !(this instanceof Sgd)) {
          throw new IllegalArgumentException(
              "Only Sgd takes complex parameters. Keep the two parts in a real tensor.");
        }
      }
      for (Tensor tensor : tensors) {
        held.add(NamedTensors.identity(tensor));
        group.slots.add(new Slot(tensor));
        parameters.push_back(tensor);
      }
    } finally {
      Reference.reachabilityFence(added);
    }
    groups.add(group);
  }

  /** Returns the learning rate of a group, by the order in which they were added. */
  public final double getLearningRate(int group) {
    return groups.get(group).learningRate;
  }

  /** This is for schedules. As in Python, the rate may be below 0, which some reach as they end. */
  public final void setLearningRate(int group, double learningRate) {
    if (!Double.isFinite(learningRate)) {
      throw new IllegalArgumentException("The learning rate must be finite, not " + learningRate);
    }
    groups.get(group).learningRate = learningRate;
  }

  /** This is for schedules that move more than the rate, such as the momentum. */
  public final void setOptions(int group, O options) {
    groups.get(group).options = Objects.requireNonNull(options, "options");
  }

  /** Takes away every gradient. */
  public final void zeroGrad() {
    slots().forEach(slot -> slot.parameter.mutable_grad().reset());
  }

  /** The vector stays the optimizer's. A tensor that is taken from it joins the current scope. */
  @Override
  public final TensorVector parameters() {
    requireOpen();
    return parameters;
  }

  @Override
  public final void step() {
    forEachGroup(this::step);
    noteStep();
  }

  /** Frees the state. The parameters stay the model's. Closing again does nothing. */
  @Override
  public final void close() {
    if (!parameters.isNull()) {
      slots().forEach(Slot::close);
      parameters.close();
    }
  }

  /** Updates the slots, all of which have a gradient. A scope is open, and autograd is off. */
  abstract void step(List<Slot> slots, double learningRate, O options);

  /** Returns what a parameter of such a group has once it has been stepped. */
  abstract Set<String> stateNames(O options);

  /** Names the class that has these bits in Python. */
  abstract String pythonClass();

  abstract PythonOptions inPython(O options);

  /** Gives the options that a group with the present ones has after a load. */
  abstract O fromPython(PythonOptions saved, O present);

  /** Checks what a schedule may leave out of range after its last step. */
  void requireUsable(O options) {}

  interface GroupStep<O> {
    void apply(List<Slot> slots, double learningRate, O options);
  }

  final void forEachGroup(GroupStep<O> step) {
    groups().forEach(group -> requireUsable(group.options));
    try (PointerScope scope = new PointerScope();
        NoGradGuard noGrad = new NoGradGuard()) {
      for (Group<O> group : groups()) {
        List<Slot> active = group.slots.stream().filter(s -> s.parameter.grad().defined()).toList();
        step.apply(active, group.learningRate, group.options);
      }
    }
  }

  final void noteStep() {
    stepsTaken++;
    lastRates = groups.stream().map(group -> group.learningRate).toList();
  }

  final List<Group<O>> groups() {
    requireOpen();
    return groups;
  }

  final List<Slot> slots() {
    return groups().stream().flatMap(group -> group.slots.stream()).toList();
  }

  final void requireDense(List<Slot> slots) {
    if (slots.stream().anyMatch(slot -> slot.parameter.grad().is_sparse())) {
      throw new IllegalArgumentException(
          getClass().getSimpleName() + " takes no sparse gradients. Use Sgd for those parameters.");
    }
  }

  static Tensor decayed(Tensor gradient, Tensor parameter, double weightDecay) {
    return weightDecay == 0 ? gradient : gradient.add(parameter, new Scalar(weightDecay));
  }

  static double requireNotNegative(String name, double value) {
    if (!(value >= 0)) {
      throw new IllegalArgumentException(name + " must be 0 or more, not " + value);
    }
    return value;
  }

  private void requireOpen() {
    if (parameters.isNull()) {
      throw new IllegalStateException("This optimizer is closed. Close it after the last step.");
    }
  }
}
