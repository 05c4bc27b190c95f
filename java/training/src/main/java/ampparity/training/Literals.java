package ampparity.training;

import com.google.gson.JsonPrimitive;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.regex.Pattern;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.Layout;
import org.bytedeco.pytorch.global.torch.MemoryFormat;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * Reads the constants of a graph. A number is a Boolean, a Long, a Double or a {@link Complex}. A
 * dtype, a layout or a memory format comes only by its name, since libtorch trusts their codes.
 */
final class Literals {
  record Complex(double real, double imaginary) {}

  static final Map<String, ScalarType> DTYPES =
      Stream.concat(
              Arrays.stream(StoredType.values()).map(type -> type.dtype),
              Stream.of(ScalarType.ComplexHalf, ScalarType.ComplexDouble))
          .collect(Collectors.toUnmodifiableMap(Summary::nameOf, dtype -> dtype));

  static final Map<String, DeviceType> DEVICES_WITH_AUTOCAST =
      Arrays.stream(DeviceType.values())
          .filter(torch::is_autocast_available)
          .collect(Collectors.toUnmodifiableMap(Literals::lowerCase, device -> device));

  static final Map<String, Precision> PRECISIONS =
      Arrays.stream(Precision.values())
          .collect(Collectors.toUnmodifiableMap(Literals::lowerCase, precision -> precision));

  private static final Map<String, Map<String, ?>> NAMED =
      Map.of(
          "dtype", DTYPES,
          "device", Map.of("model", DeviceType.CPU),
          "layout", Map.of("strided", Layout.Strided, "sparse_coo", Layout.Sparse),
          "memory_format",
              Map.of(
                  "contiguous_format", MemoryFormat.Contiguous,
                  "preserve_format", MemoryFormat.Preserve,
                  "channels_last", MemoryFormat.ChannelsLast,
                  "channels_last_3d", MemoryFormat.ChannelsLast3d));

  private static final Pattern HEX =
      Pattern.compile("-?0x[0-9a-f](\\.[0-9a-f]{1,13})?p[+-]?\\d{1,4}");

  private Literals() {}

  static Object read(Field field) {
    if (field.isNull()) {
      return null;
    }
    if (field.json() instanceof JsonPrimitive plain) {
      if (plain.isNumber()) {
        return field.integer();
      }
      return plain.isBoolean() ? (Object) field.truth() : field.text();
    }
    if (field.has("float")) {
      return real(field.get("float"));
    }
    if (field.has("complex")) {
      List<Field> parts = field.get("complex").items();
      field.require(parts.size() == 2, "must have two parts");
      return new Complex(real(parts.get(0)), real(parts.get(1)));
    }
    for (String kind : NAMED.keySet()) {
      if (field.has(kind)) {
        return field.get(kind).oneOf(NAMED.get(kind));
      }
    }
    throw field.invalid("is no constant");
  }

  /** Reads one that must be of this class. */
  static <T> T read(Field field, Class<T> kind) {
    Object value = read(field);
    field.require(kind.isInstance(value), "must be a " + kind.getSimpleName());
    return kind.cast(value);
  }

  static Object number(Field field) {
    Object value = read(field);
    field.require(
        value instanceof Boolean || value instanceof Number, "must be a boolean or a real number");
    return value;
  }

  static String lowerCase(Enum<?> constant) {
    return constant.name().toLowerCase(Locale.ROOT);
  }

  private static double real(Field field) {
    return switch (field.text()) {
      case "inf" -> Double.POSITIVE_INFINITY;
      case "-inf" -> Double.NEGATIVE_INFINITY;
      case "nan" -> Double.NaN;
      default -> {
        field.require(HEX.matcher(field.text()).matches(), "must be a float in hexadecimal");
        yield Double.parseDouble(field.text());
      }
    };
  }
}
