package ampparity.training;

import ampparity.training.Graph.Place;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.GradMode;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.IValueArrayRef;
import org.bytedeco.pytorch.IValueVector;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorBase;
import org.bytedeco.pytorch.VoidTensorHook;

/**
 * This records one step of an {@link ExportedModel} in detail: each operator, and each gradient
 * between them. python_ref/_detail.py records the same.
 *
 * <p>Only a leaf gets a hook. That of another tensor cannot be removed once the tensor is changed
 * in place, and would crash the JVM in a later backward pass. Those retain their gradients instead.
 */
final class Detail {
  private static final int MOST_CHARACTERS = 1 << 25; // half of what a line may take

  private record Operator(
      String name, String module, String line, List<Integer> arguments, List<Integer> results) {}

  private final Module model;
  private final Thread thread = Thread.currentThread();
  private final List<Summary> tensors = new ArrayList<>();
  private final Map<Integer, List<Summary>> gradients = new LinkedHashMap<>();
  private final List<Operator> operators = new ArrayList<>();
  // Each is held, so that no other tensor can take its address.
  private final Map<Long, Held> byAddress = new HashMap<>();

  /** It watches the model from now until it is closed. */
  Detail(Module model) {
    this.model = model;
    if (model instanceof ExportedModel exported) {
      exported.detail = this;
    }
  }

  /** Tells whether a call of the model that starts now is to be recorded. */
  boolean startsCall() {
    if (!Thread.currentThread().equals(thread) || !GradMode.is_enabled()) {
      return false;
    }
    // So the memory does not grow with the batches of a step.
    List<Held> settled = byAddress.values().stream().filter(Held::isSettled).toList();
    settled.forEach(Held::release);
    return true;
  }

  /** Makes the call, which takes its arguments from the stack and leaves its results there. */
  void record(AtenOperator operator, Place place, IValueVector stack) {
    List<Integer> arguments = numbersIn(stack);
    operator.handle().callBoxed(stack);
    List<Integer> results = numbersIn(stack);
    results.removeAll(arguments);
    if (!results.isEmpty()) {
      operators.add(
          new Operator(operator.name(), place.module(), place.line(), arguments, results));
    }
  }

  /** Removes every hook, frees every tensor, and returns the field {@code detail} of the step. */
  Map<String, Object> close() {
    if (!(model instanceof ExportedModel exported)) {
      return missing("its model is written by hand. Only an ExportedModel shows its operators");
    }
    exported.detail = null;
    if (exported.isOfVersion1()) {
      return missing("its model's file has version 1. Export the model again");
    }
    List.copyOf(byAddress.values()).forEach(Held::release);
    Map<String, Object> found = new LinkedHashMap<>(Map.of("tensors", tensors));
    found.put("gradients", gradients);
    found.put("operators", operators);
    if (operators.isEmpty()) {
      return missing("its model did not run with gradients in the recorder's thread");
    }
    boolean fits = TraceFile.textOf(found).length() <= MOST_CHARACTERS;
    return fits ? found : missing("the step has too many operators");
  }

  private static Map<String, Object> missing(String why) {
    return Map.of("missing", why);
  }

  private List<Integer> numbersIn(IValueVector stack) {
    List<Integer> numbers = new ArrayList<>();
    try (PointerScope scope = new PointerScope()) {
      for (long i = 0; i < stack.size(); i++) {
        addNumbers(stack.get(i), numbers);
      }
    }
    return numbers;
  }

  private void addNumbers(IValue value, List<Integer> numbers) {
    if (value.isList()) {
      IValueArrayRef items = value.toListRef();
      for (long i = 0; i < items.size(); i++) {
        addNumbers(items.at(i), numbers);
      }
    } else if (value.isTensor()) {
      Tensor tensor = value.toTensor();
      // Python has a plain number in the place of a wrapped one.
      if (tensor.defined() && !tensor.unsafeGetTensorImpl().is_wrapped_number()) {
        numbers.add(
            byAddress.computeIfAbsent(addressOf(tensor), unknown -> new Held(tensor)).look());
      }
    }
  }

  private static long addressOf(Tensor tensor) {
    return tensor.unsafeGetTensorImpl().address();
  }

  private static Summary summaryIfAny(Tensor tensor) {
    try {
      return Summary.of(tensor);
    } catch (RuntimeException unreadable) { // such as a nested tensor, which must not stop the run
      return null;
    }
  }

  private final class Held {
    private final Tensor tensor;
    private int number = -1;
    private long version;
    private VoidTensorHook hook;
    private int hookIndex;

    Held(Tensor borrowed) {
      tensor = new Tensor(borrowed).retainReference();
    }

    /** Returns its number. A tensor that has been changed in place counts as another. */
    int look() {
      if (number < 0 || hasChanged()) {
        number = tensors.size();
        version = presentVersion();
        tensors.add(summaryIfAny(tensor));
      }
      if (tensor.requires_grad() && GradMode.is_enabled()) {
        if (!tensor.is_leaf()) {
          tensor.retain_grad();
        } else if (hook == null) {
          addHook();
        }
      }
      return number;
    }

    /** Tells whether nothing more is to be learnt from it. A weight keeps its number. */
    boolean isSettled() {
      return hook == null && (!tensor.retains_grad() || tensor.grad().defined());
    }

    void release() {
      byAddress.remove(addressOf(tensor));
      if (hook != null) {
        tensor.remove_hook(hookIndex);
        hook.close();
      } else if (tensor.retains_grad() && !hasChanged()) {
        take(tensor.grad());
      }
      tensor.close();
    }

    private void addHook() {
      hook =
          new VoidTensorHook() {
            @Override
            public void call(TensorBase gradient) {
              try (Tensor handle = new Tensor(gradient)) {
                take(handle);
              }
            }
          }.retainReference();
      hookIndex = tensor.register_hook(hook);
    }

    private void take(Tensor gradient) {
      if (gradient.defined()) {
        gradients.computeIfAbsent(number, first -> new ArrayList<>()).add(summaryIfAny(gradient));
      }
    }

    private boolean hasChanged() {
      return presentVersion() != version;
    }

    private long presentVersion() {
      return tensor.is_inference() ? 0 : tensor._version();
    }
  }
}
