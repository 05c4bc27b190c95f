package ampparity.training;

import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;

/** This is what an exported model returns. Each tensor has a name of its own. */
record Outputs(List<String> names, TensorVector tensors) {
  /** Closes the vector, and returns handles that join the current scope. */
  Map<String, Tensor> handOver() {
    try (tensors) {
      Map<String, Tensor> named = new LinkedHashMap<>();
      for (int i = 0; i < names.size(); i++) {
        named.put(names.get(i), new Tensor(tensors.get(i)));
      }
      return named;
    }
  }
}
