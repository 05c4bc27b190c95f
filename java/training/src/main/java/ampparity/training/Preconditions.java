package ampparity.training;

import static java.util.Map.entry;

import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.function.Consumer;
import java.util.stream.IntStream;
import org.bytedeco.javacpp.LongPointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.IValueVector;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * Some kernels that real models need trust their arguments, and crash the process on wrong ones.
 * These are the checks that they lack.
 */
record Preconditions(List<String> names, IValueVector stack) {
  private static final Map<String, Consumer<Preconditions>> BY_OPERATOR =
      Map.ofEntries(
          entry("_weight_norm", Preconditions::weightNorm),
          entry("arange", Preconditions::range),
          entry("embedding_bag", Preconditions::bags),
          entry("fused_moving_avg_obs_fake_quant", Preconditions::observer),
          entry("gru", call -> call.layers(3)),
          entry("gru_cell", call -> call.cell(3)),
          entry("lstm", call -> call.layers(4)),
          entry("lstm_cell", call -> call.cell(4)),
          entry("rnn_relu", call -> call.layers(1)),
          entry("rnn_tanh", call -> call.layers(1)),
          entry("pad", call -> call.padding("pad")),
          entry("pdist", Preconditions::distances),
          entry("reflection_pad3d", Preconditions::paddingOfVolumes),
          entry("replication_pad3d", Preconditions::paddingOfVolumes),
          entry("scaled_dot_product_attention", Preconditions::attention));

  /** Returns the check of a stack, for an overload whose parameters have these names. */
  static Consumer<IValueVector> of(String operator, List<String> names) {
    Consumer<Preconditions> check = BY_OPERATOR.get(operator);
    if (check == null) {
      return stack -> {};
    }
    return stack -> {
      try (PointerScope scope = new PointerScope()) {
        check.accept(new Preconditions(names, stack));
      }
    };
  }

  private void weightNorm() {
    Tensor v = tensor("v");
    long dim = get("dim").toInt();
    boolean isFused = v.dim() > 0 && (dim == 0 || dim == v.dim() - 1);
    require(v.numel() > 0, "v is empty");
    require(!isFused || tensor("g").numel() == v.size(dim), "g does not have the size of v");
  }

  private void range() {
    if (!names.contains("step") || get("step").isInt()) {
      return;
    }
    boolean isLong =
        names.contains("out")
            ? tensor("out").scalar_type().value == ScalarType.Long.value
            : (!get("dtype").isNone() && get("dtype").toInt() == ScalarType.Long.value);
    require(!isLong || get("step").toScalar().toLong() != 0, "its step is 0 as an integer");
  }

  private void bags() {
    long mode = get("mode").toInt();
    require(mode >= 0 && mode <= 2, "it has no mode " + mode);
    require(tensor("indices").dim() == 1, "its indices are no vector");
    long[] offsets = integers("offsets");
    long count = tensor("indices").numel();
    require(offsets.length > 0 || count == 0, "it has indices and no offsets");
    boolean endsWithThem = offsets.length > 0 && offsets[offsets.length - 1] == count;
    require(endsWithThem || !get("include_last_offset").toBool(), "its last offset is not the end");
    for (int i = 0; i < offsets.length; i++) {
      long next = i + 1 < offsets.length ? offsets[i + 1] : count;
      require(offsets[i] >= 0 && offsets[i] <= next, "its offsets do not rise within its indices");
    }
  }

  private void observer() {
    boolean isPerRow = get("per_row_fake_quant").toBool();
    long axis = get("ch_axis").toInt();
    require(!isPerRow || axis >= 0, "its axis is negative");
    long rows = isPerRow ? tensor("self").size(axis) : 1;
    boolean willResize = isPerRow && tensor("running_min").numel() == 0;
    for (String name : List.of("running_min", "running_max", "scale", "zero_point")) {
      require(
          willResize || tensor(name).numel() == rows, name + " does not have " + rows + " items");
    }
  }

  private void cell(int gates) {
    long hidden = tensor("w_hh").size(-1);
    requireShape(tensor("w_hh"), gates * hidden, hidden);
    Tensor input = tensor("input");
    require(input.dim() == 2, "its input is no matrix");
    requireShape(tensor("w_ih"), gates * hidden, input.size(1));
    for (Tensor state : states()) {
      requireShape(state, input.size(0), hidden);
    }
    for (String bias : List.of("b_ih", "b_hh")) {
      if (!get(bias).isNone()) {
        requireShape(tensor(bias), gates * hidden);
      }
    }
  }

  private void layers(int gates) {
    boolean isPacked = names.contains("batch_sizes");
    Tensor input = tensor(isPacked ? "data" : "input");
    require(input.dim() == (isPacked ? 2 : 3), "its input has another rank");
    long rows = isPacked ? packedRows() : input.size(get("batch_first").toBool() ? 0 : 1);
    Tensor[] states = states();
    require(states.length == (gates == 4 ? 2 : 1), "it has another number of states");
    long out = states[0].size(-1); // which is not the hidden size if an LSTM projects
    long hidden = states[states.length - 1].size(-1);
    int directions = get("bidirectional").toBool() ? 2 : 1;
    long layers = get("num_layers").toInt();
    int biases = get("has_biases").toBool() ? 2 : 0;
    int each = 2 + biases + (out == hidden ? 0 : 1);
    Tensor[] weights = tensors("params");
    require(
        layers > 0 && layers <= weights.length && weights.length == layers * directions * each,
        "it has another number of weights");
    for (Tensor state : states) {
      requireShape(state, layers * directions, rows, state.size(-1));
    }
    for (int first = 0; first < weights.length; first += each) {
      long in = first < directions * each ? input.size(-1) : directions * out;
      requireShape(weights[first], gates * hidden, in);
      requireShape(weights[first + 1], gates * hidden, out);
      for (int bias = 0; bias < biases; bias++) {
        requireShape(weights[first + 2 + bias], gates * hidden);
      }
    }
  }

  private Tensor[] states() {
    return get("hx").isTensor() ? new Tensor[] {tensor("hx")} : tensors("hx");
  }

  private long packedRows() {
    long[] sizes = integers("batch_sizes");
    long total = tensor("data").size(0);
    require(
        sizes.length > 0
            && Arrays.stream(sizes).sum() == total
            && IntStream.range(0, sizes.length)
                .allMatch(i -> sizes[i] > 0 && sizes[i] <= (i == 0 ? total : sizes[i - 1])),
        "its batch sizes are not those of packed sequences");
    return sizes[0];
  }

  private void paddingOfVolumes() {
    require(padding("padding") == 6, "its padding does not have 6 numbers");
  }

  /** Returns how many numbers it has. Larger ones would overflow in a sum. */
  private int padding(String name) {
    long[] amounts = get(name).toIntVector().get();
    require(Arrays.stream(amounts).allMatch(n -> n == (int) n), "its padding is too large");
    return amounts.length;
  }

  /** It is the backward pass that would crash. */
  private void distances() {
    require(!tensor("self").requires_grad() || tensor("self").size(0) > 0, "it has no rows");
  }

  private void attention() {
    if (get("enable_gqa").toBool()) {
      require(tensor("key").size(-3) > 0 && tensor("value").size(-3) > 0, "it has no heads");
    }
  }

  private IValue get(String name) {
    return stack.get(names.indexOf(name));
  }

  private Tensor tensor(String name) {
    return get(name).toTensor();
  }

  private Tensor[] tensors(String name) {
    return get(name).toTensorVector().get();
  }

  private long[] integers(String name) {
    require(tensor(name).dim() == 1, "its " + name + " are no vector");
    Tensor plain = TensorBytes.plain(tensor(name).to(ScalarType.Long));
    long[] values = new long[Math.toIntExact(plain.numel())];
    if (values.length > 0) {
      new LongPointer(plain.data_ptr()).get(values);
    }
    return values;
  }

  private static void requireShape(Tensor tensor, long... shape) {
    if (!Arrays.equals(tensor.shape(), shape)) {
      throw new IllegalArgumentException(
          "a tensor has the shape %s, where %s is needed"
              .formatted(Arrays.toString(tensor.shape()), Arrays.toString(shape)));
    }
  }

  private static void require(boolean holds, String otherwise) {
    if (!holds) {
      throw new IllegalArgumentException(otherwise);
    }
  }
}
