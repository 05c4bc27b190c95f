package ampparity.training;

import com.google.gson.JsonElement;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.bytedeco.pytorch.LongOptional;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;

/**
 * This cuts the tensors of a Hugging Face checkpoint from a model's own, as
 * parity_tests/export/origins.py has described them. It throws an unchecked exception at a
 * malformed description.
 */
record Origins(Map<String, Tensor> weights) {
  private record Origin(
      JsonElement view,
      List<Long> shape,
      List<Long> strides,
      long offset,
      List<JsonElement> join,
      long dimension) {}

  /** The tensors join the current scope. */
  Map<String, Tensor> follow(Map<String, JsonElement> origins) {
    Map<String, Tensor> tensors = new TreeMap<>();
    origins.forEach((name, origin) -> tensors.put(name, follow(origin)));
    return tensors;
  }

  Tensor named(String name) {
    if (!weights.containsKey(name)) {
      throw new IllegalArgumentException("the model has no " + name);
    }
    return weights.get(name).detach();
  }

  private Tensor follow(JsonElement json) {
    if (json.isJsonPrimitive()) {
      return named(json.getAsString());
    }
    Origin origin = SafetensorsReader.STRICT.fromJson(json, Origin.class);
    if (origin.join() != null) {
      Tensor[] parts = origin.join().stream().map(this::follow).toArray(Tensor[]::new);
      return torch.cat(new TensorVector(parts), origin.dimension());
    }
    Tensor whole = follow(origin.view()).contiguous();
    requireWithin(origin, whole.numel());
    LongOptional start = new LongOptional(whole.storage_offset() + origin.offset());
    return whole.as_strided(array(origin.shape()), array(origin.strides()), start);
  }

  /** libtorch would allow a view to reach into a neighbour, or to repeat itself without end. */
  private static void requireWithin(Origin view, long size) {
    boolean isValid = view.offset() >= 0 && view.shape().size() == view.strides().size();
    // In double, where an absurd shape cannot wrap around to a plausible size.
    double count = 1;
    double last = (double) view.offset();
    for (int i = 0; isValid && i < view.shape().size(); i++) {
      double length = view.shape().get(i).doubleValue();
      double stride = view.strides().get(i).doubleValue();
      isValid = length > 0 && stride >= 0;
      count *= length;
      last += (length - 1) * stride;
    }
    if (!isValid || count > (double) size || last >= (double) size) {
      throw new IllegalArgumentException("a view reaches beyond its tensor");
    }
  }

  private static long[] array(List<Long> numbers) {
    return numbers.stream().mapToLong(Long::longValue).toArray();
  }
}
