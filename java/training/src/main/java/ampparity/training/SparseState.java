package ampparity.training;

import ampparity.training.SafetensorsReader.Entry;
import java.io.IOException;
import java.util.Map;
import java.util.stream.IntStream;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;

/**
 * This is the velocity that SGD makes of sparse gradients. It is saved as its indices and values,
 * since a dense copy would add the same numbers in another order.
 */
final class SparseState {
  private static final String INDICES = ".indices";
  private static final String VALUES = ".values";

  private SparseState() {}

  static Map<String, Tensor> partsOf(String key, Tensor state) {
    return Map.of(key + INDICES, state._indices(), key + VALUES, state._values());
  }

  /** Takes its parts out of the entries, if both are there. */
  static void plan(Plan plan, Map<String, Entry> entries, String prefix, Slot slot, String name)
      throws IOException {
    String key = prefix + name;
    if (!entries.containsKey(key + INDICES) || !entries.containsKey(key + VALUES)) {
      return;
    }
    Tensor indices = plan.reader.read(entries.remove(key + INDICES));
    Tensor values = plan.reader.read(entries.remove(key + VALUES));
    Tensor parameter = slot.parameter;
    try {
      requireInside(indices, values, parameter.shape());
      Tensor state = torch.sparse_coo_tensor(indices, values, parameter.shape());
      plan.add(() -> slot.put(name, state.to(parameter.device(), parameter.scalar_type())));
    } catch (RuntimeException invalid) {
      plan.note("misshapen", "optimizer." + key);
    }
  }

  /** libtorch looks at the indices only when it has to find the shape itself. */
  private static void requireInside(Tensor indices, Tensor values, long[] shape) {
    long[] least = torch.sparse_coo_tensor(indices, values).shape();
    if (IntStream.range(0, shape.length)
        .anyMatch(dimension -> least[dimension] > shape[dimension])) {
      throw new IndexOutOfBoundsException();
    }
  }
}
