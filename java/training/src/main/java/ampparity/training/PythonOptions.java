package ampparity.training;

import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonPrimitive;
import java.util.List;
import java.util.Set;

/**
 * These are the options of a parameter group, under Python's names and as a checkpoint has them. A
 * reader throws {@link Difference} at an option that Java cannot follow with the same bits.
 */
final class PythonOptions {
  /** Its message goes on from the words "optimizer 0". */
  static final class Difference extends RuntimeException {
    private static final long serialVersionUID = 1;

    Difference(String message) {
      super(message);
    }
  }

  private static final List<String> NOT_IN_JAVA =
      List.of("maximize", "capturable", "differentiable");
  // Each chooses a way to compute, and Python tells False from None in them.
  private static final Set<String> WAYS = Set.of("foreach", "fused");

  final JsonObject json;

  PythonOptions() {
    this(new JsonObject());
  }

  PythonOptions(JsonObject json) {
    this.json = json;
  }

  PythonOptions with(String name, double number) {
    json.addProperty(name, number);
    return this;
  }

  PythonOptions with(String name, boolean flag) {
    json.addProperty(name, flag);
    return this;
  }

  PythonOptions with(PythonOptions others) {
    json.asMap().putAll(others.json.asMap());
    return this;
  }

  /** Python's optimizer has these flags, and Java's is as it is with all of them off. */
  PythonOptions withOff(String... names) {
    List.of(names).forEach(name -> with(name, false));
    return this;
  }

  PythonOptions withBetas(Beta first, Beta second) {
    JsonArray betas = new JsonArray();
    List.of(first, second).forEach(beta -> betas.add(encoded(beta)));
    json.add("betas", betas);
    return this;
  }

  /** Gives those that a later save has to repeat, since Java's own do not tell them. */
  PythonOptions beyond(PythonOptions own) {
    JsonObject others = json.deepCopy();
    others.keySet().removeIf(name -> own.json.has(name) && !WAYS.contains(name));
    return new PythonOptions(others);
  }

  double number(String name) {
    return numberIn(name, required(name));
  }

  boolean flag(String name) {
    JsonElement value = required(name);
    if (value.isJsonPrimitive() && value.getAsJsonPrimitive().isBoolean()) {
      return value.getAsBoolean();
    }
    return !value.isJsonNull() && numberIn(name, value) != 0;
  }

  /** Older versions of torch lack some flags. */
  boolean isOn(String name) {
    return json.has(name) && flag(name);
  }

  Beta beta(int index) {
    if (!(required("betas") instanceof JsonArray betas) || betas.size() != 2) {
      throw new Difference("had betas that are no pair");
    }
    if (betas.get(index) instanceof JsonObject tensor
        && tensor.get("dtype") instanceof JsonPrimitive dtype
        && Beta.DTYPES.containsKey(dtype.getAsString())) {
      return new Beta(numberIn("betas", tensor.get("value")), Beta.DTYPES.get(dtype.getAsString()));
    }
    return new Beta(numberIn("betas", betas.get(index)), null);
  }

  /** The constructor decides such a flag, and so a load cannot. */
  void requireFlag(String name, boolean present) {
    if (json.has(name) && flag(name) != present) {
      throw new Difference("had " + name + (present ? "=False, not True" : "=True, not False"));
    }
  }

  void requireWhatJavaHas() {
    if (json.has("lr")) { // a plain number is among the file's tensors instead
      throw noNumber("lr");
    }
    for (String name : NOT_IN_JAVA) {
      if (isOn(name)) {
        throw new Difference("had " + name + "=True, which Java lacks");
      }
    }
  }

  private JsonElement required(String name) {
    if (!json.has(name)) {
      throw new Difference("was of another kind, since it had no " + name);
    }
    return json.get(name);
  }

  private static double numberIn(String name, JsonElement value) {
    if (value instanceof JsonPrimitive number
        && number.isNumber()
        && Double.isFinite(number.getAsDouble())) {
      return number.getAsDouble();
    }
    throw noNumber(name);
  }

  private static Difference noNumber(String name) {
    return new Difference("had a tensor or another object as its " + name + ", not a number");
  }

  private static JsonElement encoded(Beta beta) {
    if (beta.dtype() == null) {
      return new JsonPrimitive(beta.value());
    }
    JsonObject tensor = new JsonObject();
    Beta.DTYPES.forEach(
        (name, dtype) -> {
          if (dtype == beta.dtype()) {
            tensor.addProperty("dtype", name);
          }
        });
    tensor.addProperty("value", beta.value());
    return tensor;
  }
}
