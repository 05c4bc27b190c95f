package ampparity.bridge;

import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** One line from the runner. */
record Request(JsonObject json) {
  static Request parse(String line) {
    return new Request(JsonParser.parseString(line).getAsJsonObject());
  }

  String op() {
    return text("op");
  }

  String text(String key) {
    return json.get(key).getAsString();
  }

  List<String> texts(String key) {
    return json.getAsJsonArray(key).asList().stream().map(JsonElement::getAsString).toList();
  }

  boolean flag(String key) {
    return json.get(key).getAsBoolean();
  }

  Boolean optionalFlag(String key) {
    return json.get(key).isJsonNull() ? null : flag(key);
  }

  int integer(String key) {
    return json.get(key).getAsInt();
  }

  long[] integers(String key) {
    return json.getAsJsonArray(key).asList().stream().mapToLong(JsonElement::getAsLong).toArray();
  }

  double number(String key) {
    return toDouble(json.get(key));
  }

  double[] numbers(String key) {
    return json.getAsJsonArray(key).asList().stream().mapToDouble(Request::toDouble).toArray();
  }

  Map<String, double[]> numbersByName(String key) {
    Request named = new Request(json.getAsJsonObject(key));
    Map<String, double[]> numbers = new LinkedHashMap<>();
    named.json.keySet().forEach(name -> numbers.put(name, named.numbers(name)));
    return numbers;
  }

  DeviceType device() {
    return text("device").equals("cuda") ? DeviceType.CUDA : DeviceType.CPU;
  }

  /** Null if it is to be inherited. */
  ScalarType dtype() {
    return json.get("dtype").isJsonNull() ? null : Dtypes.named(text("dtype"));
  }

  private static double toDouble(JsonElement value) {
    return switch (value.getAsString()) {
      case "inf" -> Double.POSITIVE_INFINITY;
      case "-inf" -> Double.NEGATIVE_INFINITY;
      case "nan" -> Double.NaN;
      default -> Double.parseDouble(value.getAsString());
    };
  }
}
