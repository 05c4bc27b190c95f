package ampparity.bridge;

import com.google.gson.JsonArray;
import com.google.gson.JsonObject;
import com.google.gson.JsonPrimitive;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** Numbers and tensors as the protocol writes them. */
final class Json {
  private Json() {}

  static JsonPrimitive of(double value) {
    if (Double.isFinite(value)) {
      return new JsonPrimitive(value);
    }
    return new JsonPrimitive(Double.isNaN(value) ? "nan" : value > 0 ? "inf" : "-inf");
  }

  static JsonArray valuesOf(Tensor tensor) {
    Tensor stored = tensor.is_sparse() ? tensor._values() : tensor;
    double[] values = new double[(int) stored.numel()];
    if (values.length > 0) {
      stored.detach().to(ScalarType.Double).cpu().contiguous().data_ptr_double().get(values);
    }
    return arrayOf(values);
  }

  static JsonObject output(Tensor tensor) {
    JsonObject output = output(Dtypes.nameOf(tensor.scalar_type()), valuesOf(tensor));
    output.addProperty("requires_grad", tensor.requires_grad());
    return output;
  }

  static JsonObject output(String dtype, JsonArray values) {
    JsonObject output = new JsonObject();
    output.addProperty("dtype", dtype);
    output.add("values", values);
    return output;
  }

  static JsonArray arrayOf(double... values) {
    JsonArray array = new JsonArray(values.length);
    for (double value : values) {
      array.add(of(value));
    }
    return array;
  }
}
