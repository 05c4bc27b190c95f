package ampparity.training;

import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.StringTensorDict;
import org.bytedeco.pytorch.StringTensorDictItem;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;

/** This is a module's tensors by their names. */
public final class NamedTensors {
  private NamedTensors() {}

  /**
   * Returns Python's {@code named_parameters()}: in its order, and with a tied weight under its
   * first name. Each handle is the caller's, and joins the current scope. Those of libtorch's own
   * {@code parameters()} and {@code named_parameters()} crash the JVM once their container is
   * freed.
   */
  public static Map<String, Tensor> parametersOf(Module module) {
    try (StringTensorDict parameters = module.named_parameters()) {
      return owned(distinct(parameters, new HashSet<>()));
    }
  }

  /**
   * Returns Python's {@code named_buffers()}, in the same way. A tied weight's further names are
   * none.
   */
  static Map<String, Tensor> buffersOf(Module module) {
    try (StringTensorDict parameters = module.named_parameters();
        StringTensorDict buffers = module.named_buffers()) {
      Set<Long> seen = new HashSet<>();
      distinct(parameters, seen);
      return owned(distinct(buffers, seen));
    }
  }

  private static Map<String, Tensor> owned(Map<String, Tensor> borrowed) {
    borrowed.replaceAll((name, tensor) -> new Tensor(tensor));
    return borrowed;
  }

  /** They are borrowed from the dictionary. */
  static Map<String, Tensor> of(StringTensorDict named) {
    Map<String, Tensor> tensors = new LinkedHashMap<>();
    for (long i = 0; i < named.size(); i++) {
      StringTensorDictItem item = named.get(i);
      try (BytePointer name = item.key()) {
        tensors.put(name.getString(StandardCharsets.UTF_8), item.value());
      }
    }
    return tensors;
  }

  /** A tied tensor has only its first name, as in Python's {@code named_parameters}. */
  static Map<String, Tensor> distinct(StringTensorDict named, Set<Long> seen) {
    Map<String, Tensor> tensors = of(named);
    tensors.values().removeIf(tensor -> !seen.add(identity(tensor)));
    return tensors;
  }

  /** libtorch lists a layer that is used twice two times, where Python lists it once. */
  static List<Tensor> distinct(TensorVector tensors) {
    Set<Long> seen = new HashSet<>();
    return Arrays.stream(tensors.get()).filter(tensor -> seen.add(identity(tensor))).toList();
  }

  /** Returns a number that is the same for all handles of one tensor. */
  static long identity(Tensor tensor) {
    return tensor.unsafeGetTensorImpl().address();
  }
}
