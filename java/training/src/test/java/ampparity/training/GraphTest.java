package ampparity.training;

import static ampparity.training.HandMade.graph;
import static ampparity.training.HandMade.returning;
import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;

import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.GradMode;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Each kind of node does what docs/formats.md says. */
class GraphTest {
  /** It has sizes as values, lists, a region, and a switch on the number of rows. */
  static final String VARIED =
      """
      {op: size, args: [$0, 0], out: [1]},
      {op: enter, args: [null, {dtype: bfloat16}, true, true]},
      {op: 'aten::linear', args: [$0, @0], out: [2], at: 0},
      {op: exit},
      {op: 'aten::to.dtype', args: [$2, {dtype: float32}, false, false, null], out: [3]},
      {op: 'aten::unbind.int', args: [$3, 1], out: [4]},
      {op: get, args: [$4, -1], out: [5]},
      {op: 'aten::view', args: [$5, [$1, 1]], out: [6]},
      {op: 'aten::cat', args: [[$3, $6], 1], out: [7]},
      {op: gt, args: [$1, 1], out: [8]},
      {op: switch, args: [$8], cases: [
        {equals: true, nodes: [
          {op: 'aten::div.Tensor', args: [$7, $1], out: [9]},
          {op: return, args: [$9], names: [y]}]},
        {equals: false, nodes: [
          {op: 'aten::mul.Tensor', args: [$3, {float: '-0x1.8p+1'}], out: [9]},
          {op: return, args: [$9], names: [y]}]}]}
      """;

  private final PointerScope scope = new PointerScope();
  private final List<ExportedModel> models = new ArrayList<>();
  private final Tensor x = torch.ones(2, 3);

  @TempDir Path folder;

  @AfterEach
  void close() {
    models.forEach(ExportedModel::close);
    scope.close();
  }

  private ExportedModel model(String nodes) throws IOException {
    models.add(HandMade.load(folder, graph(nodes)));
    return models.get(models.size() - 1);
  }

  /** Returns the value 1. */
  private Tensor result(String nodes, Tensor input) throws IOException {
    return model(nodes + ", " + returning(1)).forward(input);
  }

  private static Tensor full(double value, long... shape) {
    return torch.full(shape, new Scalar(value));
  }

  @Test
  void aSwitchGoesOnWithItsCaseAndGradientsReachTheWeights() throws IOException {
    ExportedModel model = model(VARIED);
    assertThat(torch.equal(model.forward(torch.ones(1, 3)), full(-3, 1, 3))).isTrue();
    Tensor y = model.forward(full(1.001, 4, 3)); // which bfloat16 rounds to 1
    assertThat(torch.equal(y, full(0.25, 4, 4))).isTrue();
    y.sum().backward();
    assertThat(model.parameters().get(0).grad().sum().item_float()).isEqualTo(12);
  }

  @Test
  void aNumberInThePlaceOfATensorWidensADtypeOnlyAsInPython() throws IOException {
    String nodes =
        "{op: 'aten::to.dtype', args: [$0, {dtype: %s}], out: [2]},"
            + " {op: 'aten::mul.Tensor', args: [$2, %s], out: [1]}";
    for (String row :
        List.of(
            "bool true bool",
            "bool 2 int64",
            "int8 2 int8",
            "int8 {float:'0x1p-1'} float32",
            "bfloat16 {float:inf} bfloat16",
            "float32 {complex:['0x0.0p+0','0x1p+0']} complex64")) {
      String[] cells = row.split(" ", -1);
      assertThat(Summary.dtypeOf(result(nodes.formatted(cells[0], cells[1]), x)))
          .as(row)
          .isEqualTo(cells[2]);
    }
  }

  @Test
  void operatorsTakeAndGiveNumbers() throws IOException {
    String nodes =
        """
        {op: 'aten::sum', args: [$0], out: [2]},
        {op: 'aten::item', args: [$2], out: [3]},
        {op: check, args: [$3, {float: '0x1.8p+2'}]},
        {op: 'aten::equal', args: [$0, $0], out: [4]},
        {op: check, args: [$4, true]},
        {op: 'aten::sym_size.int', args: [$0, 1], out: [5]},
        {op: 'aten::mul.Scalar', args: [$2, {complex: ['0x0p+0', '0x1p+0']}], out: [6]},
        {op: 'aten::item', args: [$6], out: [7]},
        {op: 'aten::full', args: [[$5], $7, null, {layout: strided}, {device: model}], out: [8]},
        {op: 'aten::imag', args: [$8], out: [9]},
        {op: 'aten::nan_to_num', args: [$9, $5], out: [1]}
        """;
    assertThat(torch.equal(result(nodes, x), full(6, 3))).isTrue();
  }

  @Test
  void factsAreThoseOfTheTensor() throws IOException {
    String nodes =
        """
        {op: 'aten::t', args: [$0], out: [1]},
        {op: stride, args: [$1, -1], out: [2]}, {op: check, args: [$2, 3], why: stride},
        {op: rank, args: [$1], out: [3]}, {op: check, args: [$3, 2]},
        {op: numel, args: [$1], out: [4]}, {op: check, args: [$4, 6]},
        {op: is_contiguous, args: [$1, {memory_format: contiguous_format}], out: [5]},
        {op: check, args: [$5, false]},
        {op: requires_grad, args: [@0], out: [6]}, {op: check, args: [$6, true]},
        {op: 'aten::chunk', args: [$1, 3], out: [7]},
        {op: length, args: [$7], out: [8]}, {op: check, args: [$8, 3]}
        """;
    assertThat(result(nodes, x).shape()).containsExactly(3, 2);
    assertThatIllegalArgumentException()
        .isThrownBy(() -> result(nodes, torch.ones(3, 2)))
        .withMessageContaining("only if stride");
  }

  @Test
  void indicesMayHaveGapsAndAResultMayBeUndefined() throws IOException {
    String nodes =
        """
        {op: 'aten::arange', args: [1], out: [2]},
        {op: 'aten::index.Tensor', args: [$0, [null, $2]], out: [3]},
        {op: 'aten::unsqueeze', args: [$3, 0], out: [4]},
        {op: 'aten::ones', args: [[3, 1]], out: [5]}, {op: 'aten::ones', args: [[3]], out: [6]},
        {op: 'aten::ones', args: [[1, 1]], out: [7]}, {op: 'aten::ones', args: [[1]], out: [8]},
        {op: 'aten::_native_multi_head_attention',
         args: [$4, $4, $4, 1, 1, $5, $6, $7, $8, null, false], out: [%s]}
        """;
    assertThat(result(nodes.formatted("1, 9"), x).shape()).containsExactly(1, 2, 1);
    assertThatIllegalArgumentException()
        .isThrownBy(() -> result(nodes.formatted("9, 1"), x))
        .withMessageContaining("its tensor is undefined");
  }

  @Test
  void aSliceOfAllIsTheTensorItself() throws IOException {
    String slice = "{op: slice, args: [$0, 1, %s], out: [1]}";
    assertThat(result(slice.formatted("0, 3, 1"), x).is_same(x)).isTrue();
    assertThat(result(slice.formatted("-3, 3, 1"), x).is_same(x)).isFalse();
    assertThat(result(slice.formatted("0, 2, 1"), x).shape()).containsExactly(2, 2);
    assertThat(result(slice.formatted("0, 3, 2"), x).shape()).containsExactly(2, 2);
  }

  @Test
  void weightsChangeThroughTheirData() throws IOException {
    ExportedModel model =
        model(
            """
            {op: data, args: [@0], out: [1]}, {op: 'aten::mul_.Tensor', args: [$1, 2], out: [2]},
            {op: set_data, args: [@1, $0]}, {op: set_requires_grad, args: [@0, false]},
            """
                + returning(0));
    model.forward(x);
    assertThat(model.parameters().get(0).sum().item_float()).isEqualTo(6);
    assertThat(model.parameters().get(0).requires_grad()).isFalse();
    assertThat(torch.equal(model.buffers().get(0), x)).isTrue();
  }

  @Test
  void aFailureNamesItsPlaceAndLeavesTheModesAsTheyWere() throws IOException {
    ExportedModel model =
        model(
            """
            {op: gradients, args: [false]}, {op: enter, args: [cpu, {dtype: float16}, true, true]},
            {op: 'aten::mm', args: [$0, @0], out: [1], at: 0}, {op: exit},
            """
                + returning(1));
    assertThat(model.forward(x).requires_grad()).isFalse();
    assertThat(GradMode.is_enabled()).isTrue();
    assertThatIllegalArgumentException()
        .isThrownBy(() -> model.forward(torch.ones(2, 2)))
        .withMessageStartingWith("aten::mm failed in layer (net.py:7): mat1 and mat2")
        .withMessageEndingWith("The model was given float32[2, 2].")
        .withMessageNotContaining("frame #");
    assertThat(GradMode.is_enabled()).isTrue();
    assertThat(torch.is_autocast_enabled(DeviceType.CPU)).isFalse();
    assertThat(torch.get_autocast_dtype(DeviceType.CPU).intern()).isEqualTo(ScalarType.BFloat16);
  }

  @Test
  void aConditionThatDoesNotHoldIsToldInWords() throws IOException {
    String size = "{op: size, args: [$0, 0], out: [1]}, ";
    String why = "at: 0, why: 'it has one row'";
    for (String rest :
        List.of(
            "{op: check, args: [$1, 1], %s}, %s",
            "{op: switch, args: [$1], %s, cases: [{equals: 1, nodes: [%s]}]}")) {
      ExportedModel model = model(size + rest.formatted(why, returning(0)));
      assertThat(model.forward(torch.ones(1, 3)).numel()).isEqualTo(3);
      assertThatIllegalArgumentException()
          .isThrownBy(() -> model.forward(x))
          .withMessage(
              "This model's graph is right only if it has one row, in layer (net.py:7). It was"
                  + " given float32[2, 3]. Export it with such a batch.");
    }
  }

  @Test
  void aValueIsFreedAfterItsLastUse() {
    String nodes =
        """
        {op: 'aten::stack', args: [[$0, $0]], out: [1]}, {op: rank, args: [$1], out: [2]},
        {op: switch, args: [%s], cases: [
          {equals: 0, nodes: [{op: return, args: [$1], names: [y]}]},
          {equals: 1, nodes: [{op: return, args: [$1, $0], names: [y, x]}]}]}
        """;
    assertThat(handlesOfXAtTheEnd(nodes.formatted(0))).isEqualTo(1);
    assertThat(handlesOfXAtTheEnd(nodes.formatted(1))).isEqualTo(3);
  }

  /** The frame's scope is still open when they are counted. */
  private long handlesOfXAtTheEnd(String nodes) {
    try (PointerScope inner = new PointerScope()) {
      Field description = Field.parse(HandMade.description(graph(nodes)).toString());
      new Calls(description, Precision.FP32, List.of())
          .run(true, Inputs.of(new Tensor[] {x}), null);
      return x.use_count();
    }
  }

  @Test
  void nothingIsLeftButTheOutputs() throws IOException {
    ExportedModel model = model(VARIED);
    Tensor unfit = torch.ones(2, 2);
    long before = Pointer.totalCount();
    try (PointerScope step = new PointerScope()) {
      model.forward(x);
      assertThatIllegalArgumentException().isThrownBy(() -> model.forward(unfit));
      assertThat(Pointer.totalCount()).isEqualTo(before + 1);
    }
    assertThat(Pointer.totalCount()).isEqualTo(before);
    ExportedModel.load(folder.resolve("model")).close();
    assertThat(Pointer.totalCount()).isEqualTo(before);
  }

  @Test
  void threadsShareAModel() throws IOException {
    ExportedModel model = model(VARIED);
    List<CompletableFuture<Boolean>> threads = new ArrayList<>();
    for (int rows : List.of(2, 4, 8)) {
      threads.add(
          CompletableFuture.supplyAsync(
              () -> isAlwaysRight(model, rows), task -> new Thread(task).start()));
    }
    assertThat(threads).allMatch(CompletableFuture::join);
  }

  private static boolean isAlwaysRight(ExportedModel model, int rows) {
    for (int i = 0; i < 100; i++) {
      try (PointerScope step = new PointerScope()) {
        if (!torch.equal(model.forward(torch.ones(rows, 3)), full(1.0 / rows, rows, 4))) {
          return false;
        }
      }
    }
    return true;
  }
}
