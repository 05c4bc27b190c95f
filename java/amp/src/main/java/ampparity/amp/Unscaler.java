package ampparity.amp;

import java.lang.ref.Reference;
import java.util.LinkedHashMap;
import java.util.Map;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Dispatcher;
import org.bytedeco.pytorch.GenericList;
import org.bytedeco.pytorch.GradMode;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.IValueVector;
import org.bytedeco.pytorch.InferenceMode;
import org.bytedeco.pytorch.OperatorHandle;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorList;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * This hands an optimizer's gradients to torch's kernel, which the binding lacks.
 *
 * <p>Making a native object costs as much as unscaling several small tensors. So each thread keeps
 * the arguments for the usual gradients, which are dense float32 ones on the CPU. Between calls
 * they hold no gradient.
 */
final class Unscaler {
  private static final ThreadLocal<Unscaler> OF_THE_THREAD = ThreadLocal.withInitial(Unscaler::new);

  /** The kernel takes one device and one dtype at a time. */
  private record Kind(boolean isOnCpu, byte device, byte dtype) {}

  private final OperatorHandle kernel;
  private final TensorList usual;
  private final IValueVector arguments;
  private final IValueVector stack;
  // These point into the two tensors among the arguments.
  private final FloatPointer found;
  private final FloatPointer factor;

  /** All is retained, since the first call may come inside a caller's scope. */
  private Unscaler() {
    try (PointerScope scope = new PointerScope();
        InferenceMode ordinaryTensors = new InferenceMode(false)) {
      kernel =
          Dispatcher.singleton()
              .findSchemaOrThrow("aten::_amp_foreach_non_finite_check_and_unscale_", "")
              .retainReference();
      usual = new TensorList().retainReference();
      Tensor flag = Kernels.float32(0, torch.empty(0));
      Tensor multiplier = flag.clone();
      arguments = argumentsOf(usual, flag, multiplier).retainReference();
      stack = new IValueVector().retainReference();
      found = flag.data_ptr_float();
      factor = multiplier.data_ptr_float();
    }
  }

  static Found unscale(Target target, float inverseScale) {
    return OF_THE_THREAD.get().run(target, inverseScale, false);
  }

  /** This is for a fused optimizer, which unscales by itself and so can take float16 gradients. */
  static Found check(Target target) {
    return OF_THE_THREAD.get().run(target, 1, true);
  }

  private Found run(Target target, float inverseScale, boolean takesHalf) {
    boolean gradWasEnabled = GradMode.is_enabled();
    try (PointerScope scope = new PointerScope()) {
      GradMode.set_enabled(false);
      Map<Kind, TensorList> others = new LinkedHashMap<>();
      for (TensorVector group : target.groups()) {
        sort(group, others, takesHalf);
      }
      if (usual.empty() && others.isEmpty()) {
        return Found.NOTHING;
      }
      boolean overflows = usualOverflow(inverseScale);
      for (TensorList alike : others.values()) {
        overflows |= overflow(alike, inverseScale);
      }
      return overflows ? Found.OVERFLOW : Found.FINITE;
    } finally {
      usual.clear();
      GradMode.set_enabled(gradWasEnabled);
      Reference.reachabilityFence(target);
    }
  }

  /** Puts each gradient in its list. None has been touched if this refuses one. */
  private void sort(TensorVector group, Map<Kind, TensorList> others, boolean takesHalf) {
    long count = group.size();
    // One borrowed handle moves along the vector. A subclass might hand out a copy.
    Tensor parameter = count == 0 ? null : new TensorVector((Pointer) group).get(0);
    for (long i = 0; i < count; i++) {
      Tensor gradient = parameter.position(i).grad();
      if (gradient.is_cpu()
          && !gradient.is_sparse()
          && gradient.scalar_type().value == ScalarType.Float.value) {
        usual.push_back(gradient);
      } else if (gradient.defined()) {
        requireUnscalable(gradient, takesHalf);
        Kind kind =
            new Kind(
                gradient.is_cpu(),
                gradient.unsafeGetTensorImpl().get_device(),
                gradient.scalar_type().value);
        others
            .computeIfAbsent(kind, first -> new TensorList())
            .push_back(Kernels.storedValues(gradient));
      }
    }
  }

  private static void requireUnscalable(Tensor gradient, boolean takesHalf) {
    boolean isTaken =
        switch (gradient.scalar_type().intern()) {
          case Float, Double -> true;
          case BFloat16 -> !gradient.is_cuda();
          case Half -> takesHalf;
          default -> false;
        };
    if (!isTaken) {
      throw new IllegalArgumentException(
          "Only float32 and float64 gradients can be unscaled, and on the CPU bfloat16 ones;"
              + " never float16. Keep the parameters in float32.");
    }
  }

  private boolean usualOverflow(float inverseScale) {
    found.put(0);
    factor.put(inverseScale);
    kernel.callBoxed(stack.put(arguments));
    return found.get() != 0;
  }

  private boolean overflow(TensorList alike, float inverseScale) {
    Tensor first = alike.get(0);
    Tensor flag = Kernels.float32(0, first);
    kernel.callBoxed(argumentsOf(alike, flag, Kernels.float32(inverseScale, first)));
    return flag.item_bool();
  }

  private static IValueVector argumentsOf(TensorList gradients, Tensor flag, Tensor multiplier) {
    // A List<Tensor> is a GenericList in all but name, and only that makes an IValue.
    IValue list = new IValue(new GenericList((Pointer) gradients));
    return new IValueVector(list, new IValue(flag), new IValue(multiplier));
  }
}
