package ampparity.training;

import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.Map;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * This is one parameter, and what its optimizer keeps for it under Python's names. It owns them
 * all.
 */
final class Slot implements AutoCloseable {
  static final String STEP = "step";

  final Tensor parameter;
  private final Map<String, Tensor> state = new LinkedHashMap<>();

  Slot(Tensor parameter) {
    this.parameter = new Tensor(parameter).retainReference();
  }

  Map<String, Tensor> state() {
    return Collections.unmodifiableMap(state);
  }

  /** It is made on first use, as zeros, and so after a load or a move of the model. */
  Tensor get(String name) {
    Tensor kept = state.get(name);
    return kept != null ? kept : put(name, torch.zeros_like(parameter));
  }

  /**
   * Returns the count of steps. Like Python's, it stays on the CPU unless a fused kernel reads it.
   */
  Tensor steps(boolean onDevice) {
    Tensor kept = state.get(STEP);
    if (kept == null) {
      kept = put(STEP, torch.scalar_tensor(new Scalar(0)).to(ScalarType.Float));
    }
    return onDevice && kept.is_cpu() && !parameter.is_cpu()
        ? put(STEP, kept.to(parameter.device(), ScalarType.Float))
        : kept;
  }

  /** Adds one to the count on the CPU, and returns it. In place, which saves two operator calls. */
  float countStep() {
    FloatPointer count = steps(false).data_ptr_float();
    return count.put(count.get() + 1).get();
  }

  /** Keeps a tensor that belongs to the current scope. */
  Tensor put(String name, Tensor tensor) {
    Tensor old = state.put(name, tensor.retainReference());
    if (old != null) {
      old.close();
    }
    return tensor;
  }

  void clear() {
    state.values().forEach(Tensor::close);
    state.clear();
  }

  @Override
  public void close() {
    clear();
    parameter.close();
  }
}
