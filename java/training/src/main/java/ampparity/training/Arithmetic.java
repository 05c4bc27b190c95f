package ampparity.training;

import static java.util.Map.entry;

import java.math.BigDecimal;
import java.math.BigInteger;
import java.math.MathContext;
import java.util.Map;
import java.util.function.BinaryOperator;
import java.util.function.DoubleBinaryOperator;
import java.util.function.DoubleUnaryOperator;
import java.util.function.IntPredicate;
import java.util.function.LongBinaryOperator;
import java.util.function.UnaryOperator;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;

/**
 * This is Python's arithmetic on Booleans, Longs and Doubles. Where Python would raise, or give a
 * complex number or an integer of over 64 bits, it throws an {@link ArithmeticException}.
 */
final class Arithmetic {
  static final Map<String, UnaryOperator<Object>> UNARY =
      Map.of(
          "neg", a -> a instanceof Double x ? (Object) (-x) : Math.negateExact(integer(a)),
          "abs", a -> a instanceof Double x ? (Object) Math.abs(x) : Math.absExact(integer(a)),
          "floor", rounding(Math::floor),
          "ceil", rounding(Math::ceil),
          "trunc", rounding(x -> x < 0 ? Math.ceil(x) : Math.floor(x)));

  static final Map<String, BinaryOperator<Object>> BINARY =
      Map.ofEntries(
          entry("add", mixed(Math::addExact, (x, y) -> x + y)),
          entry("sub", mixed(Math::subtractExact, (x, y) -> x - y)),
          entry("mul", mixed(Math::multiplyExact, (x, y) -> x * y)),
          entry("truediv", dividing(Arithmetic::quotient)),
          entry("floordiv", dividing(mixed(Arithmetic::floorOfWhole, Arithmetic::floorOfReal))),
          entry("mod", dividing(mixed(Math::floorMod, Arithmetic::remainder))),
          entry("pow", Arithmetic::power),
          entry("and", bitwise((i, j) -> i & j)),
          entry("or", bitwise((i, j) -> i | j)),
          entry("xor", bitwise((i, j) -> i ^ j)),
          entry("lshift", (a, b) -> exact(big(a).shiftLeft(Math.min(shift(b), Long.SIZE)))),
          entry("rshift", (a, b) -> exact(big(a).shiftRight(shift(b)))),
          entry("eq", (a, b) -> holds(a, b, order -> order == 0)),
          entry("ne", (a, b) -> !holds(a, b, order -> order == 0)),
          entry("lt", (a, b) -> holds(a, b, order -> order < 0)),
          entry("le", (a, b) -> holds(a, b, order -> order <= 0)),
          entry("gt", (a, b) -> holds(a, b, order -> order > 0)),
          entry("ge", (a, b) -> holds(a, b, order -> order >= 0)));

  /** Below this, a double holds every integer. */
  private static final double EXACT = 0x1p53;

  private Arithmetic() {}

  /** This is equality for a graph's conditions: all NaNs are equal, and 0.0 is not -0.0. */
  static boolean same(Object a, Object b) {
    return (a instanceof Double && b instanceof Double)
        ? a.equals(b)
        : holds(a, b, order -> order == 0);
  }

  static long integer(Object number) {
    if (number instanceof Long whole) {
      return whole;
    } else if (number instanceof Boolean truth) {
      return truth ? 1 : 0;
    }
    throw new ArithmeticException("it cannot take " + number);
  }

  static double real(Object number) {
    return number instanceof Double x ? x : (double) integer(number);
  }

  private static boolean areWhole(Object a, Object b) {
    return !(a instanceof Double || b instanceof Double);
  }

  private static BinaryOperator<Object> mixed(LongBinaryOperator whole, DoubleBinaryOperator real) {
    return (a, b) ->
        areWhole(a, b)
            ? (Object) whole.applyAsLong(integer(a), integer(b))
            : (Object) real.applyAsDouble(real(a), real(b));
  }

  private static BinaryOperator<Object> dividing(BinaryOperator<Object> division) {
    return (a, b) -> {
      require(real(b) != 0, "it divides by zero");
      return division.apply(a, b);
    };
  }

  private static BinaryOperator<Object> bitwise(LongBinaryOperator operator) {
    return (a, b) -> {
      long bits = operator.applyAsLong(integer(a), integer(b));
      return (a instanceof Boolean && b instanceof Boolean) ? (Object) (bits != 0) : (Object) bits;
    };
  }

  private static UnaryOperator<Object> rounding(DoubleUnaryOperator direction) {
    return a -> {
      if (!(a instanceof Double x)) {
        return integer(a);
      }
      require(x >= -0x1p63 && x < 0x1p63, x + " is no integer of 64 bits");
      return (long) direction.applyAsDouble(x);
    };
  }

  /** Python rounds the quotient of two integers only once, however large they are. */
  private static Object quotient(Object a, Object b) {
    if (areWhole(a, b) && real(a) != 0 && isLarge(a, b)) {
      return decimal(a).divide(decimal(b), new MathContext(150)).doubleValue();
    }
    return real(a) / real(b);
  }

  private static long floorOfWhole(long i, long j) {
    return j == -1 ? Math.negateExact(i) : Math.floorDiv(i, j);
  }

  /** It goes by the exact remainder, so 1 // 0.1 is 9. */
  private static double floorOfReal(double x, double y) {
    double rest = x % y;
    double quotient = (x - rest) / y - ((rest != 0 && (rest < 0) != (y < 0)) ? 1 : 0);
    if (quotient == 0) {
      return Math.copySign(0, x / y);
    }
    double floor = Math.floor(quotient);
    return quotient - floor > 0.5 ? floor + 1 : floor;
  }

  private static double remainder(double x, double y) {
    double rest = x % y;
    if (rest == 0) {
      return Math.copySign(0, y);
    }
    return (rest < 0) != (y < 0) ? rest + y : rest;
  }

  private static Object power(Object a, Object b) {
    if (areWhole(a, b) && integer(b) >= 0) {
      // Beyond 64, only whether it is odd can matter to a result that fits.
      return exact(big(a).pow((int) Math.min(integer(b), Long.SIZE + integer(b) % 2)));
    }
    double power = powerOfC(real(a), real(b));
    if (Double.isFinite(real(a)) && Double.isFinite(real(b))) {
      require(!Double.isNaN(power), "its result is complex");
      require(Double.isFinite(power), real(a) == 0 ? "it divides by zero" : "it overflows");
    }
    return power;
  }

  /** For one element libtorch calls the C library, as Python does. Math.pow may round otherwise. */
  static double powerOfC(double base, double exponent) {
    try (PointerScope scope = new PointerScope()) {
      Tensor tensor = torch.scalar_to_tensor(new Scalar(base));
      return torch.pow(tensor, torch.scalar_to_tensor(new Scalar(exponent))).item_double();
    }
  }

  private static int shift(Object count) {
    require(integer(count) >= 0, "it shifts by a negative count");
    return (int) Math.min(integer(count), Integer.MAX_VALUE);
  }

  private static boolean holds(Object a, Object b, IntPredicate order) {
    double x = real(a);
    double y = real(b);
    if (x == y && Double.isFinite(x) && isLarge(a, b)) {
      return order.test(decimal(a).compareTo(decimal(b)));
    }
    return !Double.isNaN(x) && !Double.isNaN(y) && order.test(x < y ? -1 : x > y ? 1 : 0);
  }

  private static boolean isLarge(Object a, Object b) {
    return Math.abs(real(a)) >= EXACT || Math.abs(real(b)) >= EXACT;
  }

  private static BigDecimal decimal(Object number) {
    return number instanceof Double x ? new BigDecimal(x) : new BigDecimal(integer(number));
  }

  private static BigInteger big(Object number) {
    return BigInteger.valueOf(integer(number));
  }

  private static long exact(BigInteger number) {
    require(number.bitLength() < Long.SIZE, "it overflows");
    return number.longValue();
  }

  private static void require(boolean holds, String otherwise) {
    if (!holds) {
      throw new ArithmeticException(otherwise);
    }
  }
}
