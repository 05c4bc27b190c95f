package ampparity.training;

import static ampparity.training.HandMade.graph;
import static ampparity.training.HandMade.returning;
import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.IOException;
import java.nio.file.Path;
import java.util.Map;
import java.util.stream.Stream;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** A file that someone has edited is refused as it loads, with the cause, and touches no files. */
class EditedModelTest {
  private final PointerScope scope = new PointerScope();

  @TempDir Path folder;

  @AfterEach
  void close() {
    scope.close();
  }

  private static Stream<String[]> rows(String table) {
    return table.lines().map(row -> row.split(" => ", 2));
  }

  private void assertRefused(String members, String cause) {
    assertThatThrownBy(() -> HandMade.load(folder, members).close(), members)
        .isInstanceOf(CheckpointException.class)
        .hasMessageContaining(cause);
  }

  @Test
  void operatorsMustBeAllowedAndArgumentsMustFitThem() {
    rows("""
         {op: 'aten::from_file', args: [x, true, 1], out: [1]} => [0][0].op is "aten::from_file", which is not allowed
         {op: 'aten::_print', args: [x]} => not allowed
         {op: 'prim::Print', args: [x]} => not allowed
         {op: 'aten::relu.a.b', args: [$0], out: [1]} => not allowed
         {op: 'aten::ones.names', args: [[1], [x]], out: [1]} => not allowed
         {op: exec, args: [x]} => not allowed
         {op: 'aten::relu.other', args: [$0], out: [1]} => this libtorch does not have
         {op: 'aten::relu', args: [], out: [1]} => args lack self
         {op: 'aten::relu', args: [$0, $0], out: [1]} => too many
         {op: 'aten::relu', args: [$0]} => must have 1 results
         {op: 'aten::relu', args: [null], out: [1]} => args[0] must be of the type Tensor
         {op: 'aten::relu', args: [[$0]], out: [1]} => args[0] must be of the type Tensor
         {op: 'aten::relu_', args: [1], out: [1]} => since it is written to
         {op: 'aten::to.dtype', args: [$0, 99], out: [1]} => must be of the type ScalarType
         {op: 'aten::to.dtype', args: [$0, {dtype: qint8}], out: [1]} => which is none of
         {op: 'aten::to.device', args: [$0, {device: cuda}], out: [1]} => none of [model]
         {op: 'aten::clone', args: [$0, 1], out: [1]} => must be of the type MemoryFormat?
         {op: 'aten::bernoulli', args: [$0, 1], out: [1]} => must be of the type Generator?
         {op: 'aten::view', args: [$0, [$0]], out: [1]} => must be a number
         {op: 'aten::view', args: [$0, [[6]]], out: [1]} => is no constant
         {op: 'aten::view', args: [$0, [1.5]], out: [1]} => must be an integer
         {op: 'aten::view', args: [$0, [{float: inf}]], out: [1]} => must be of the type int
         {op: 'aten::cat', args: [[$0, null]], out: [1]} => must be of the type Tensor
         {op: 'aten::add.Tensor', args: [$0, {float: '1.5'}], out: [1]} => in hexadecimal
         {op: rank, args: [$0], out: [1]}, {op: 'aten::to.dtype', args: [$0, $1], out: [2]} => ScalarType
         {op: enter, args: [nowhere, null, true, true]}, {op: exit} => which is none of
         """)
        .forEach(row -> assertRefused(graph(row[0] + ", " + returning(0)), row[1]));
  }

  @Test
  void valuesAndRegionsMustBeInOrderOnEachPath() {
    rows("""
         {op: rank, args: [$1], out: [1]}, END => used before it is defined
         {op: rank, args: [$0], out: [0]}, END => defined already
         {op: rank, args: [$0], out: [16777216]}, END => below 16777216
         {op: rank, args: [@2], out: [1]}, END => below 2, and is 2
         {op: rank, args: [$0], out: [1], at: 1}, END => at must be at least 0 and below 1
         {op: length, args: [$0], out: [1]}, END => must be a list
         {op: neg, args: [$0], out: [1]}, END => must be a number
         {op: rank, args: [$0], out: [1]}, {op: return, args: [$1], names: [y]} => must be a tensor
         {op: return, args: [$0, $0], names: [y, y]} => another name for each
         {op: return, args: [], names: []} => must return a tensor
         {op: exit}, END => not open
         {op: enter, args: [null, null, false, null]}, END => leaves a region open
         END, END => must be the last
         {op: gradients, args: [true]} => must be a return or a switch
         {op: switch, args: [1], cases: []} => must have a case
         {op: switch, args: [1], cases: [{equals: 1, nodes: []}]} => must end in
         {op: switch, args: [1], cases: [{equals: 1, nodes: [END]}, {equals: 1, nodes: [END]}]} => twice
         {op: switch, args: [1], cases: [{equals: 1, nodes: [{op: data, args: [$0], out: [1]}, END]}, \
         {equals: 2, nodes: [{op: return, args: [$1], names: [y]}]}]} => before it is defined
         """)
        .forEach(row -> assertRefused(graph(row[0].replace("END", returning(0))), row[1]));
  }

  @Test
  void weightsAndCallsMustBeSane() {
    rows("""
         weights: [{name: other, role: buffer}] => not in the file
         weights: [{WEIGHT}, {WEIGHT}] => which is taken
         weights: [{WEIGHT, aliases: ['a..b']}] => no name of a module's tensor
         weights: [{WEIGHT, role: code}] => which is none of
         weights: [{WEIGHT, strides: [1]}] => one for each dimension
         weights: [{WEIGHT, strides: [-1, 3]}] => negative
         weights: [{WEIGHT, strides: [9223372036854775807, 1]}] => too large
         weights: [{WEIGHT, offset: -1}] => from 0 to 63
         weights: [{WEIGHT, offset: 64}] => from 0 to 63
         calls: [{CALL, graph: 1}] => below 1
         calls: [{CALL, refusal: never}] => belongs to no call
         settings: {default_dtype: int8} => must be one of
         settings: {colour: true} => does not know
         """
            .replace("WEIGHT", "name: 'layer.weight', role: buffer")
            .replace("CALL", HandMade.CALL))
        .forEach(row -> assertRefused(row[0], row[1]));
  }

  @Test
  void aWeightGetsItsStrides() throws IOException {
    for (long[] strides : new long[][] {{1, 3}, {0, 1}, {8, 2}}) {
      String weights = "weights: [{name: 'layer.weight', role: frozen, strides: [%d, %d]}]";
      try (ExportedModel model = HandMade.load(folder, weights.formatted(strides[0], strides[1]))) {
        Tensor weight = model.parameters().get(0);
        assertThat(new long[] {weight.stride(0), weight.stride(1)}).isEqualTo(strides);
        assertThat(weight.trace().item_float()).isEqualTo(strides[0] == 0 ? 1 : 3);
      }
    }
  }

  @Test
  void aWeightGetsItsAlignment() throws IOException {
    String weights = "weights: [{name: 'layer.weight', role: parameter, offset: 6}]";
    try (ExportedModel model = HandMade.load(folder, weights)) {
      Tensor weight = model.parameters().get(0);
      assertThat(weight.data_ptr().address() % 64).isEqualTo(24);
      assertThat(weight.trace().item_float()).isEqualTo(3);
    }
  }

  @Test
  void switchesMayBeDeepButNotEndless() throws IOException {
    try (ExportedModel deep = HandMade.load(folder, "2", Map.of(), nestedSwitches(250))) {
      assertThat(deep.forward(torch.ones(1, 2)).numel()).isEqualTo(2);
    }
    assertThatThrownBy(() -> HandMade.load(folder, "2", Map.of(), nestedSwitches(300)))
        .hasMessageContaining("levels deep");
  }

  private static String nestedSwitches(int depth) {
    String nodes =
        "{op: switch, args: [1], cases: [{equals: 1, nodes: [".repeat(depth)
            + "{op: return, args: [{value: 0}], names: [y]}"
            + "]}]}".repeat(depth);
    return HandMade.description("weights: [], graphs: [[N]]").toString().replace("\"N\"", nodes);
  }

  @Test
  void aRefusedFileLeavesNothingInMemory() {
    String members = graph("{op: 'aten::add.Tensor', args: [$0, 1], out: [1]}, " + returning(2));
    assertRefused(members, "before it is defined");
    long before = Pointer.totalCount();
    assertThatThrownBy(() -> ExportedModel.load(folder.resolve("model")))
        .hasMessageContaining("before it is defined");
    assertThat(Pointer.totalCount()).isEqualTo(before);
  }

  /** The line goes into the function that computes the result. */
  private ExportedModel scripted(String line) throws IOException {
    String source =
        """
        def training_refusal(w: List[Tensor], t: List[Tensor]) -> str:
          return ""
        def evaluation_refusal(w: List[Tensor], t: List[Tensor]) -> str:
          return ""
        def training_0(w: List[Tensor], t: List[Tensor]) -> List[Tensor]:
          v1 = t[0]
          %s
          return [v1]
        """;
    JsonObject description = HandMade.description("");
    description.addProperty("source", source.formatted(line));
    description.add("training", JsonParser.parseString("[{function: training_0}]"));
    description.add("evaluation", description.get("training"));
    return HandMade.load(folder, "1", HandMade.weights(), description.toString());
  }

  @Test
  void version1RunsNothingButWhatItsExporterWrote() throws IOException {
    Path target = folder.resolve("written");
    """
    v1 = torch.from_file(PATH, True, 4)
    torch.save(v1, PATH)
    print(v1)
    torch._print("x")
    v1 = ops.aten.from_file(PATH, True, 4)
    v1 = torch.ops.aten.from_file(PATH, True, 4)
    v1 = torch.relu(torch.from_file(PATH, True, 4))
    v1 = torch.relu(v1); torch.save(v1, PATH)
    v1 = torch.relu(v1) # comment
    v1 = torch.relu(v1)<CR>  torch.save(v1, PATH)
    v2 = torch
    v2 = torch.from_file
    v2 = (torch).from_file(PATH, True, 4)
    v2 = torch .from_file(PATH, True, 4)
    v2 = getattr(torch, "from_file")
    v2 = v1.save(PATH)
    v2 = t[0].save(PATH)
    v2 = "a".save(PATH)
    v2 = v1(PATH)
    v2 = [torch.save(v1, PATH) for v3 in t]
    v2 = torch.relu(v1)[torch.save(v1, PATH)]
    v2: torch.save(v1, PATH) = 1
    v2 = [""\"", ""\", torch.save(v1, PATH), ""\"", ""\"]
    v2 = ["\\\\", torch.save(v1, PATH), "\\\\"]
    v2 = ['", ', torch.save(v1, PATH), ', "']
    v1 = torch.to(v1, torch.device("cuda"))
    int = torch.save
    v2 = training_0(w, t)
    while True:
    with v1:
    """
        .replace("PATH", '"' + target.toString() + '"')
        .lines()
        .forEach(
            line ->
                assertThatThrownBy(
                        () -> scripted(line.replace("<CR>", "\r")).forward(torch.ones(1L)), line)
                    .isInstanceOf(CheckpointException.class)
                    .hasMessageContaining("not allowed in line 7"));
    assertThat(target).doesNotExist();
    try (ExportedModel allowed = scripted("v1 = torch.add(v1, int((2) ** (3)), alpha=-1)")) {
      assertThat(allowed.forward(torch.ones(1L)).item_float()).isEqualTo(-7);
    }
  }

  @Test
  void version1GivesLibtorchOnlyCodesThatItKnows() throws IOException {
    rows("""
         torch.ones([2], dtype=-2) => aten::ones an unknown dtype
         torch.to(v1, len(t)) => aten::to an unknown dtype
         v1 if bool(v1) else torch.softmax(v1, 0, 99) => aten::softmax an unknown dtype
         torch.ones([2], layout=55) => an unknown layout
         torch.clone(v1, memory_format=77) => an unknown memory_format
         """)
        .forEach(
            row ->
                assertThatThrownBy(() -> scripted("v1 = " + row[0])).hasMessageContaining(row[1]));
    scripted("v1 = torch.ones([2], dtype=15, layout=0)").close();
  }

  @Test
  void version1IsNeverSoDeepThatItsCompilerOverflowsTheStack() throws IOException {
    for (String around : new String[] {"(%s)", "%s and True", "not %s", "bool(%s)"}) {
      String expression = "bool(v1)";
      for (int depth = 0; depth < 190; depth++) {
        expression = around.formatted(expression);
      }
      scripted("v2 = " + expression).close();
      String deeper = "v2 = " + "(".repeat(20) + expression + ")".repeat(20);
      assertThatThrownBy(() -> scripted(deeper)).hasMessageContaining("not allowed");
    }
  }
}
