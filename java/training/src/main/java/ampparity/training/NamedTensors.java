package ampparity.training;

import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.bytedeco.pytorch.StringTensorDict;
import org.bytedeco.pytorch.StringTensorDictItem;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;

/** A module's tensors by their names. They are borrowed from the current scope. */
final class NamedTensors {
  private NamedTensors() {}

  static Map<String, Tensor> of(StringTensorDict named) {
    Map<String, Tensor> tensors = new LinkedHashMap<>();
    for (long i = 0; i < named.size(); i++) {
      StringTensorDictItem item = named.get(i);
      tensors.put(item.key().getString(StandardCharsets.UTF_8), item.value());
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

  /** The same for all handles of one tensor. */
  static long identity(Tensor tensor) {
    return tensor.unsafeGetTensorImpl().address();
  }
}
