package ampparity.training;

import java.lang.ref.Reference;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.IValueVector;
import org.bytedeco.pytorch.NoGradGuard;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;

/** This is what is done to the gradients between backward and step. */
public final class Gradients {
  /** This is a device and a dtype, in the three bytes that torch hashes. */
  private record Kind(byte deviceType, byte deviceIndex, byte dtype) {
    static Kind of(Tensor tensor) {
      Device device = tensor.device();
      return new Kind(device.type().value, device.index(), tensor.scalar_type().value);
    }

    /** Returns its place in a table of libstdc++, which starts with 13. The hash is FNV-1a. */
    int slot() {
      int hash = 0x811c9dc5;
      for (byte part : new byte[] {deviceType, deviceIndex, dtype}) {
        hash = (hash ^ Byte.toUnsignedInt(part)) * 0x01000193;
      }
      return Integer.remainderUnsigned(hash, 13);
    }
  }

  private Gradients() {}

  /**
   * This is Python's {@code clip_grad_norm_} with the 2-norm, through the same kernels. libtorch's
   * C++ one divides where Python multiplies by a reciprocal. Call {@code scaler.unscale} first.
   *
   * @return the norm before clipping
   */
  public static double clipNorm(TensorVector parameters, double maxNorm) {
    try (PointerScope scope = new PointerScope();
        NoGradGuard noGrad = new NoGradGuard()) {
      List<Tensor> gradients = of(parameters);
      if (gradients.isEmpty()) {
        return 0;
      }
      List<List<Tensor>> groups = grouped(gradients);
      Tensor total = normOf(groups, gradients.get(0).device());
      Tensor factor =
          total
              .add(new Scalar(1e-6))
              .reciprocal()
              .mul(new Scalar(maxNorm))
              .clamp_max(new Scalar(1.0));
      if (factor.item_double() != 1) { // which would change nothing
        for (List<Tensor> group : groups) {
          Tensor nearby = factor.to(group.get(0).device(), factor.scalar_type());
          Unbound.call("aten::_foreach_mul_", "Tensor", Unbound.list(group), new IValue(nearby));
        }
      }
      return total.item_double();
    } finally {
      Reference.reachabilityFence(parameters);
    }
  }

  /** Returns those that exist, each once. They are borrowed from the parameters. */
  private static List<Tensor> of(TensorVector parameters) {
    return NamedTensors.distinct(parameters).stream()
        .map(Tensor::grad)
        .filter(Tensor::defined)
        .toList();
  }

  private static Tensor normOf(List<List<Tensor>> groups, Device device) {
    TensorVector norms = new TensorVector();
    for (List<Tensor> group : groups) {
      IValueVector result =
          Unbound.call(
              "aten::_foreach_norm", "Scalar", Unbound.list(group), new IValue(2.0), new IValue());
      for (Tensor norm : result.get(0).toTensorVector().get()) {
        norms.push_back(norm.to(device, norm.scalar_type()));
      }
    }
    return torch.linalg_vector_norm(torch.stack(norms));
  }

  /**
   * Groups them by device and dtype. The order of the groups is that of a sum, and torch takes it
   * from a hash table: a new kind goes before those in its slot, or else before all.
   */
  private static List<List<Tensor>> grouped(List<Tensor> gradients) {
    Map<Kind, List<Tensor>> groups = new LinkedHashMap<>();
    for (Tensor gradient : gradients) {
      groups.computeIfAbsent(Kind.of(gradient), kind -> new ArrayList<>()).add(gradient);
    }
    List<Kind> order = new ArrayList<>();
    for (Kind kind : groups.keySet()) {
      order.add(Math.max(0, order.stream().map(Kind::slot).toList().indexOf(kind.slot())), kind);
    }
    return order.stream().map(groups::get).toList();
  }
}
