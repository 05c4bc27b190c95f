package ampparity.training;

import java.lang.ref.Reference;
import java.util.List;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;

/**
 * This is a vector whose tensors outlive it. Those of a plain vector point into it, and crash the
 * JVM once it is closed or collected.
 */
final class OwnedTensors extends TensorVector {
  /** Copies the handles. The given vector stays the caller's. */
  OwnedTensors(TensorVector tensors) {
    put(tensors);
  }

  OwnedTensors(List<Tensor> tensors) {
    super(tensors.toArray(Tensor[]::new));
  }

  /** Closes the given vector, and takes its place. */
  static OwnedTensors replacing(TensorVector tensors) {
    try (tensors) {
      return new OwnedTensors(tensors);
    }
  }

  /** Gives a handle of its own, which joins the current scope. */
  @Override
  public Tensor get(long index) {
    try {
      return new Tensor(super.get(index));
    } finally {
      Reference.reachabilityFence(this);
    }
  }
}
