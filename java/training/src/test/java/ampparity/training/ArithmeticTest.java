package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatExceptionOfType;

import org.junit.jupiter.api.Test;

/** The results are those that Python prints. */
class ArithmeticTest {
  private static Object number(String text) {
    if (text.equals("true") || text.equals("false")) {
      return Boolean.valueOf(text);
    }
    return text.matches("-?\\d+") ? (Object) Long.valueOf(text) : (Object) Double.valueOf(text);
  }

  private static Object result(String expression) {
    String[] words = expression.strip().split(" ", -1);
    return words.length == 2
        ? Arithmetic.UNARY.get(words[0]).apply(number(words[1]))
        : Arithmetic.BINARY.get(words[1]).apply(number(words[0]), number(words[2]));
  }

  @Test
  void itIsPythons() {
    String table =
        """
        true add true = 2; 1 sub 1.0 = 0.0; 0 mul -1.0 = -0.0; 1 truediv 2 = 0.5; 0 truediv -5 = -0.0;
        9007199254740993 truediv 3 = 3002399751580331.0;
        -7 floordiv 2 = -4; 1 floordiv 0.1 = 9.0; -0.5 floordiv -2 = 0.0; -1 floordiv Infinity = -1.0;
        -7 mod 2 = 1; 7 mod -2.0 = -1.0; 4.0 mod -2 = -0.0;
        2 pow 62 = 4611686018427387904; -1 pow 1001 = -1; 2 pow -1 = 0.5; 1 pow NaN = 1.0;
        true and false = false; true or 2 = 3; -1 xor 5 = -6; 15 and 7 = 7;
        1 lshift 62 = 4611686018427387904; 0 lshift 99 = 0; -1 rshift 64 = -1; 5 rshift 64 = 0;
        true eq 1.0 = true; 0.0 eq -0.0 = true; NaN ne NaN = true; NaN le NaN = false; 1 lt 2 = true;
        9007199254740993 gt 9007199254740992.0 = true; 2 ge 2.5 = false;
        neg true = -1; neg 0.0 = -0.0; abs -2 = 2; floor -0.5 = -1; ceil -0.5 = 0; trunc -1.5 = -1
        """;
    for (String row : table.split(";", -1)) {
      String[] sides = row.strip().split(" = ", 2);
      assertThat(result(sides[0])).as(row).isEqualTo(number(sides[1]));
    }
  }

  @Test
  void whatHasNoResultOf64BitsIsAnError() {
    String table =
        """
        1 truediv 0; 1.0 floordiv -0.0; 1 mod false; 0 pow -1; -8 pow 0.5; 10.0 pow 400; 2 pow 63;
        9223372036854775807 add 1; -9223372036854775808 floordiv -1; neg -9223372036854775808;
        1 lshift 63; 1 rshift -1; 1.0 and 1; floor NaN; ceil 1e19
        """;
    for (String row : table.split(";", -1)) {
      assertThatExceptionOfType(ArithmeticException.class).as(row).isThrownBy(() -> result(row));
    }
  }

  @Test
  void conditionsTellZerosApartAndNotNans() {
    assertThat(Arithmetic.same(Double.NaN, Double.longBitsToDouble(-1))).isTrue();
    assertThat(Arithmetic.same(0.0, -0.0)).isFalse();
    assertThat(Arithmetic.same(true, 1L)).isTrue();
  }
}
