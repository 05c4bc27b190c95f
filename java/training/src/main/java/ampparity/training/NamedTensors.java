package ampparity.training;

import java.nio.charset.StandardCharsets;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Set;
import org.bytedeco.pytorch.StringTensorDict;
import org.bytedeco.pytorch.StringTensorDictItem;
import org.bytedeco.pytorch.Tensor;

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

  /** The same for all handles of one tensor. */
  static long identity(Tensor tensor) {
    return tensor.unsafeGetTensorImpl().address();
  }
}
