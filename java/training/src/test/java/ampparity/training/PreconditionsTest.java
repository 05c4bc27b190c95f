package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;

import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.regex.Pattern;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.global.torch;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Arguments on which a kernel would crash the JVM are an error, and right ones are taken. */
class PreconditionsTest {
  /**
   * A row has an operator, its number of results, and its arguments with a choice of a right and a
   * wrong part. F(2, 3) is a float32 tensor of that shape, G one with gradients, and I one of
   * int32. L(2, 3) is an int64 vector of those values.
   */
  static final List<String> ROWS =
      """
      _weight_norm 1 F(<2|0>, 3), F(2, 1)
      _weight_norm 1 F(2, 3), F(<2|0>, 1)
      arange.start_step 1 0, 4, {float: '<0x1p+1|0x1p-1>'}, {dtype: int64}
      embedding_bag 4 F(3, 2), L(0, 1, 2), L(0, <1|9>, 2)
      embedding_bag.padding_idx 4 F(3, 2), L(0, 1), L(0, 2), false, <2|-2>, false, null, true, 1
      fused_moving_avg_obs_fake_quant 1 F(2), L(1), L(1), F(<1|0>), F(1), F(1), I(1), 1, 0, 7, 0
      gru_cell 1 F(1, 2), F(1, 2), F(<6|2>, 2), F(6, 2)
      lstm_cell 2 F(1, 3), [F(1, 2), F(1, 2)], F(8, 3), F(<8|1>, 2)
      gru.data 2 F(3, 1), L(2, <1|0>), F(1, 2, 1), [F(3, 1), F(3, 1)], false, 1, 0, true, false
      rnn_tanh.input 2 F(4, 1, 3), F(2, 1, 2), [F(2, 3), F(2, 2), F(2, 3), F(2, 2)], \
      false, <1|-1>, 0, true, true, false
      lstm.input 3 F(1, 4, 3), [F(1, 1, 2), F(1, 1, 2)], [F(8, 3), F(8, 2), F(8), F(<8|1>)], \
      true, 1, 0, true, false, true
      lstm.input 3 F(4, 1, 3), [F(2, 1, 1), F(2, <1|0>, 2)], \
      [F(8, 3), F(8, 1), F(1, 2), F(8, 1), F(8, 1), F(1, 2)], false, 2, 0, true, false, false
      embedding_bag 4 F(3, 2), L(0, 1), L(0<, 2|>), false, 2, false, null, true
      lstm_cell 2 F(1, 3), [F(1, 2<|, 2>), F(1, 2)], F(8, 3), F(8, 2)
      pdist 1 G(<2|0>, 3)
      reflection_pad3d 1 F(1, 2, 2, 2), [<1, 1, 1, 1, 1, 1|>]
      pad 1 F(1, 2, 2, 2), [<1, 1|MAX, MAX>, 0, 0, 0, 0], replicate
      scaled_dot_product_attention 1 F(1, 2, 3, 2), F(1, <1|0>, 3, 2), F(1, 1, 3, 2), \
      null, 0, false, null, true
      """
          .replace("MAX", Long.toString(Long.MAX_VALUE))
          .lines()
          .toList();

  private static final Pattern CHOICE = Pattern.compile("<(.*)\\|(.*)>");
  private static final Pattern TENSOR = Pattern.compile("([FGIL])\\((.*?)\\)");

  @TempDir Path folder;

  static String graph(String row, boolean isRight) {
    String[] cells = CHOICE.matcher(row).replaceAll(isRight ? "$1" : "$2").split(" ", 3);
    List<String> nodes = new ArrayList<>();
    String args =
        TENSOR.matcher(cells[2]).replaceAll(it -> tensor(it.group(1), it.group(2), nodes));
    List<Integer> out = List.of(100, 101, 102, 103).subList(0, Integer.parseInt(cells[1]));
    nodes.add("{op: 'aten::%s', args: [%s], out: %s}".formatted(cells[0], args, out));
    return HandMade.graph(String.join(", ", nodes) + ", " + HandMade.returning(100));
  }

  /** Adds the nodes that make it, and returns its value. */
  private static String tensor(String kind, String numbers, List<String> nodes) {
    if (kind.equals("G")) {
      return add("requires_grad_", tensor("F", numbers, nodes), nodes);
    } else if (!kind.equals("L")) {
      String dtype = kind.equals("F") ? "float32" : "int32";
      return add("ones", "[%s], {dtype: %s}".formatted(numbers, dtype), nodes);
    }
    List<String> items = new ArrayList<>();
    for (String number : numbers.split(", ", -1)) {
      items.add(add("scalar_tensor", number + ", {dtype: int64}", nodes));
    }
    return add("stack", items.toString(), nodes);
  }

  private static String add(String operator, String args, List<String> nodes) {
    nodes.add(
        "{op: 'aten::%s', args: [%s], out: [%d]}".formatted(operator, args, nodes.size() + 1));
    return "{value: " + nodes.size() + "}";
  }

  @Test
  void eachTakesTheRightArgumentsAndRefusesTheWrong() throws IOException {
    for (String row : ROWS) {
      try (PointerScope scope = new PointerScope();
          ExportedModel right = HandMade.load(folder, graph(row, true));
          ExportedModel wrong = HandMade.load(folder, graph(row, false))) {
        assertThat(right.forward(torch.ones(1, 1)).numel()).as(row).isPositive();
        assertThatIllegalArgumentException()
            .as(row)
            .isThrownBy(() -> wrong.forward(torch.ones(1, 1)))
            .withMessageStartingWith("aten::" + row.split(" ", 2)[0] + " failed")
            .withCauseExactlyInstanceOf(IllegalArgumentException.class);
      }
    }
  }
}
