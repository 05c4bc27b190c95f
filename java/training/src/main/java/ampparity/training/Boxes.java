package ampparity.training;

import ampparity.training.AtenOperator.SchemaType;
import ampparity.training.Literals.Complex;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.DoubleComplex;
import org.bytedeco.pytorch.GenericList;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.Layout;
import org.bytedeco.pytorch.global.torch.MemoryFormat;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * Turns {@link Literals} and lists of them into the dispatcher's values, which join the current
 * scope. Each is made only once, since that takes as long as a small operator.
 */
final class Boxes {
  private record Key(String type, boolean isOptional, Object value) {}

  private final Map<Key, IValue> made = new HashMap<>();

  /** The dispatcher converts nothing, so the result has exactly this type. */
  IValue of(SchemaType type, Object value) {
    Key key = new Key(type.name(), type.isOptional(), value);
    IValue box = made.get(key);
    if (box == null) {
      box = make(type, value);
      if (box == null) {
        throw new IllegalArgumentException(
            Field.shortened(String.valueOf(value)) + " is no " + type);
      }
      made.put(key, box);
    }
    return box;
  }

  Collection<IValue> all() {
    return made.values();
  }

  /** Returns the number that an operator gave. */
  static Object numberIn(IValue box) {
    if (box.isInt()) {
      return box.toInt();
    } else if (box.isBool()) {
      return box.toBool();
    } else if (box.isDouble()) {
      return box.toDouble();
    } else if (box.isComplexDouble()) {
      DoubleComplex number = box.toComplexDouble();
      return new Complex(number.real(), number.imag());
    }
    throw new ArithmeticException("its result does not fit into 64 bits");
  }

  /** Returns null if the value is not of the type. */
  private IValue make(SchemaType type, Object value) {
    if (value == null) {
      return type.isOptional() ? new IValue() : null;
    }
    if (type.item() != null) {
      return value instanceof List<?> items ? list(type.item(), items) : null;
    }
    boolean isWhole = value instanceof Long || value instanceof Boolean;
    return switch (type.name()) {
      case "Tensor" -> wrapped(scalar(value));
      case "Scalar" -> scalar(value);
      case "int" -> isWhole ? new IValue(Arithmetic.integer(value)) : null;
      case "float" ->
          isWhole || value instanceof Double ? new IValue(Arithmetic.real(value)) : null;
      case "bool" -> value instanceof Boolean ? scalar(value) : null;
      case "str" -> value instanceof String text ? new IValue(text) : null;
      case "ScalarType" -> value instanceof ScalarType dtype ? scalar((long) dtype.value) : null;
      case "Layout" -> value instanceof Layout layout ? scalar((long) layout.value) : null;
      case "MemoryFormat" -> value instanceof MemoryFormat it ? scalar((long) it.value) : null;
      case "Device" -> value instanceof DeviceType device ? new IValue(new Device(device)) : null;
      default -> null;
    };
  }

  private IValue list(SchemaType item, List<?> items) {
    GenericList list = new GenericList(item.inLibtorch());
    items.forEach(value -> list.push_back(of(item, value)));
    return new IValue(list);
  }

  /** As in Python, such a tensor does not widen the dtype of a result. */
  private static IValue wrapped(IValue number) {
    return number == null ? null : new IValue(torch.wrapped_scalar_tensor(number.toScalar()));
  }

  private static IValue scalar(Object value) {
    if (value instanceof Long number) {
      return new IValue(number.longValue());
    } else if (value instanceof Double number) {
      return new IValue(number.doubleValue());
    } else if (value instanceof Boolean truth) {
      return new IValue(truth.booleanValue());
    } else if (value instanceof Complex number) {
      return new IValue(new Scalar(new DoubleComplex(number.real(), number.imaginary())));
    }
    return null;
  }
}
