package ampparity.bridge;

import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonPrimitive;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import org.bytedeco.pytorch.Argument;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.Dispatcher;
import org.bytedeco.pytorch.GenericList;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.IValueVector;
import org.bytedeco.pytorch.OperatorHandle;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.Type;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;
import org.bytedeco.pytorch.global.torch.TypeKind;

/** Calls any of libtorch's operators by its name, with arguments as in protocol/operands.py. */
final class OperatorCall {
  @SuppressWarnings("ArrayRecordComponent") // it is read once, and never compared
  record Operand(long[] shape, ScalarType dtype, String fill, boolean named) {}

  private final String device;
  private boolean hasNames;

  OperatorCall(String device) {
    this.device = device;
  }

  /** Returns the dtypes of its results. */
  String run(String operator, JsonArray arguments) {
    IValueVector results = call(operator, arguments.asList(), new IValueVector());
    List<String> dtypes = new ArrayList<>();
    for (long i = 0; i < results.size(); i++) {
      if (results.get(i).isTensor() && results.get(i).toTensor().defined()) {
        dtypes.add(Dtypes.nameOf(results.get(i).toTensor().scalar_type()));
      }
    }
    return String.join(" ", dtypes);
  }

  /** The arguments go after what is on the stack, and the defaults after them. */
  private IValueVector call(String operator, List<JsonElement> arguments, IValueVector stack) {
    String[] name = (operator + ".").split("\\.", -1);
    OperatorHandle handle = Dispatcher.singleton().findSchemaOrThrow("aten::" + name[0], name[1]);
    Argument wanted = handle.schema().arguments();
    Iterator<JsonElement> given = arguments.iterator();
    for (long i = stack.size(); i < wanted.limit(); i++) {
      Argument next = wanted.getPointer(i);
      stack.push_back(
          given.hasNext() ? value(given.next(), next.type()) : next.default_value().get());
    }
    handle.callBoxed(stack);
    return stack;
  }

  private IValue value(JsonElement given, Type.TypePtr type) {
    if (given.isJsonNull()) {
      return new IValue();
    }
    if (given.isJsonObject()) {
      return tensor(Json.GSON.fromJson(given, Operand.class));
    }
    if (given.isJsonArray()) {
      boolean isOptional = type.get().kind().intern() == TypeKind.OptionalType;
      Type.TypePtr element =
          (isOptional ? type.get().containedType(0) : type).get().containedType(0);
      GenericList list = new GenericList(element);
      given.getAsJsonArray().forEach(item -> list.push_back(value(item, element)));
      return new IValue(list);
    }
    JsonPrimitive plain = given.getAsJsonPrimitive();
    if (plain.isBoolean()) {
      return new IValue(plain.getAsBoolean());
    }
    if (plain.isString()) {
      return new IValue((hasNames ? "dimname::" : "") + plain.getAsString());
    }
    boolean isWhole = plain.getAsString().matches("-?\\d+");
    return isWhole ? new IValue(plain.getAsLong()) : new IValue(plain.getAsDouble());
  }

  private IValue tensor(Operand operand) {
    Tensor values =
        operand.fill().equals("identity")
            ? torch.eye(operand.shape()[0])
            : Tensors.ones(operand.shape())
                .fill_(new Scalar(operand.fill().equals("ones") ? 1 : 0));
    IValue tensor = new IValue(values.to(new Device(device), operand.dtype()));
    if (!operand.named()) {
      return tensor;
    }
    hasNames = true;
    JsonArray names = new JsonArray();
    names.add("N");
    return new IValue(call("rename", List.of(names), new IValueVector(tensor)).get(0));
  }
}
