package ampparity.training;

import ampparity.training.AtenOperator.Parameter;
import ampparity.training.AtenOperator.SchemaType;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.function.Function;
import java.util.function.Supplier;
import org.bytedeco.pytorch.GenericList;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.Tensor;

/**
 * Checks the arguments of a graph's nodes against what is defined on the path to them, and turns
 * each into a function that fetches it from a frame.
 */
final class Arguments {
  enum Kind {
    TENSOR,
    NUMBER,
    LIST
  }

  private record Value(int slot, Kind kind) {}

  private static final int MOST_VALUES = 1 << 24;

  private final List<IValue> weights;
  private final Boxes constants;
  private final Map<Integer, Value> values = new HashMap<>();
  private final List<Integer> numbersBySlot = new ArrayList<>();
  private Set<Integer> touched = new HashSet<>();
  private int mostSlots;

  Arguments(List<IValue> weights, Boxes constants, int inputs) {
    this.weights = weights;
    this.constants = constants;
    for (int number = 0; number < inputs; number++) {
      define(number, Kind.TENSOR);
    }
  }

  /** Returns the slot of a new value. */
  int define(Field out, Kind kind) {
    int number = out.index(MOST_VALUES);
    out.require(!values.containsKey(number), "is defined already");
    touched.add(numbersBySlot.size());
    return define(number, kind);
  }

  private int define(int number, Kind kind) {
    int slot = numbersBySlot.size();
    numbersBySlot.add(number);
    values.put(number, new Value(slot, kind));
    mostSlots = Math.max(mostSlots, slot + 1);
    return slot;
  }

  /** Returns how many slots the present path has. */
  int slots() {
    return numbersBySlot.size();
  }

  int mostSlots() {
    return mostSlots;
  }

  /** Reads one case of a switch, whose values the other cases do not see. */
  <T> T apart(Supplier<T> reading) {
    int before = slots();
    T result = reading.get();
    while (slots() > before) {
      values.remove(numbersBySlot.remove(slots() - 1));
    }
    return result;
  }

  /** Returns the slots that were read or defined since the last time. */
  Set<Integer> takeTouched() {
    Set<Integer> taken = touched;
    touched = new HashSet<>();
    return taken;
  }

  Function<Frame, Object> number(Field field) {
    if (field.has("value")) {
      int slot = slotOf(field, Kind.NUMBER);
      return frame -> frame.number(slot);
    }
    Object constant = Literals.number(field);
    return frame -> constant;
  }

  Function<Frame, IValue> cell(Field field, Kind kind) {
    if (field.has("weight") && kind == Kind.TENSOR) {
      IValue weight = weights.get(field.get("weight").index(weights.size()));
      return frame -> weight;
    }
    int slot = slotOf(field, kind);
    return frame -> frame.cell(slot);
  }

  /** The tensor is borrowed from its slot. */
  Function<Frame, Tensor> tensor(Field field) {
    return cell(field, Kind.TENSOR).andThen(Arguments::definedTensorIn);
  }

  private static Tensor definedTensorIn(IValue cell) {
    Tensor tensor = cell.isTensor() ? cell.toTensor() : null;
    if (tensor == null || !tensor.defined()) {
      throw new IllegalArgumentException("its tensor is undefined");
    }
    return tensor;
  }

  /** Returns one for each of the operator's parameters. */
  List<Function<Frame, IValue>> of(AtenOperator operator, Field args) {
    List<Field> given = args.items();
    args.require(given.size() <= operator.parameters().size(), "are too many for the operator");
    List<Function<Frame, IValue>> arguments = new ArrayList<>();
    for (Parameter parameter : operator.parameters()) {
      if (arguments.size() < given.size()) {
        arguments.add(boxed(given.get(arguments.size()), parameter.type(), parameter.isWritten()));
      } else {
        args.require(parameter.byDefault() != null, "lack " + parameter.name());
        arguments.add(frame -> parameter.byDefault());
      }
    }
    return arguments;
  }

  private Function<Frame, IValue> boxed(Field field, SchemaType type, boolean isWritten) {
    if (field.json().isJsonArray()) {
      field.require(type.item() != null, "must be of the type " + type);
      return type.item().isTensor()
          ? tensors(field, type.item(), isWritten)
          : constantsAndNumbers(field, type);
    }
    Kind kind =
        field.has("value") ? valueOf(field).kind() : field.has("weight") ? Kind.TENSOR : null;
    if (kind == Kind.TENSOR || kind == Kind.LIST) {
      String name = kind == Kind.TENSOR ? "Tensor" : "Tensor[]";
      field.require(type.name().equals(name), "must be of the type " + type);
      return cell(field, kind);
    }
    field.require(!isWritten || field.isNull(), "must be a tensor, since it is written to");
    if (kind == Kind.NUMBER) {
      return boxing(type, number(field, type));
    }
    IValue constant = constant(field, type, Literals.read(field));
    return frame -> constant;
  }

  private static Function<Frame, IValue> boxing(SchemaType type, Function<Frame, Object> plain) {
    return frame -> frame.boxes.of(type, plain.apply(frame));
  }

  /** Which sort of number a value is shows only when it runs. */
  private Function<Frame, Object> number(Field field, SchemaType type) {
    boolean takesOne = List.of("Tensor", "Scalar", "int", "float", "bool").contains(type.name());
    field.require(takesOne, "must be of the type " + type);
    return number(field);
  }

  private Function<Frame, IValue> constantsAndNumbers(Field field, SchemaType type) {
    List<Function<Frame, Object>> items = new ArrayList<>();
    boolean varies = false;
    for (Field item : field.items()) {
      if (item.has("value")) {
        varies = true;
        items.add(number(item, type.item()));
      } else {
        Object value = Literals.read(item);
        constant(item, type.item(), value);
        items.add(frame -> value);
      }
    }
    Function<Frame, Object> list =
        frame -> {
          List<Object> present = new ArrayList<>(items.size());
          items.forEach(item -> present.add(item.apply(frame)));
          return present;
        };
    if (varies) {
      return boxing(type, list);
    }
    IValue constant = constant(field, type, list.apply(null));
    return frame -> constant;
  }

  private Function<Frame, IValue> tensors(Field field, SchemaType item, boolean isWritten) {
    List<Function<Frame, IValue>> items =
        field.items().stream().map(one -> boxed(one, item, isWritten)).toList();
    return frame -> {
      GenericList list = new GenericList(item.inLibtorch());
      items.forEach(one -> list.push_back(one.apply(frame)));
      return frame.lend(list);
    };
  }

  private IValue constant(Field field, SchemaType type, Object value) {
    try {
      return constants.of(type, value);
    } catch (IllegalArgumentException e) {
      throw field.invalid("must be of the type " + type);
    }
  }

  private int slotOf(Field field, Kind kind) {
    if (!field.has("value") || valueOf(field).kind() != kind) {
      throw field.invalid("must be a " + Literals.lowerCase(kind));
    }
    int slot = valueOf(field).slot();
    touched.add(slot);
    return slot;
  }

  private Value valueOf(Field field) {
    Value value = values.get(field.get("value").index(MOST_VALUES));
    field.require(value != null, "is used before it is defined");
    return value;
  }
}
