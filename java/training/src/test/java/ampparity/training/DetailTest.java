package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;

import ampparity.amp.GradScaler;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.IOException;
import java.io.StringWriter;
import java.nio.file.Path;
import java.util.List;
import java.util.function.Supplier;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.NoGradGuard;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** The test bed holds the detail of whole models to Python's. */
class DetailTest {
  private static final String NODES =
      """
      {op: 'aten::linear', args: [$0, @0], out: [1], at: 0},
      {op: 'aten::contiguous', args: [$1], out: [2]},
      {op: 'aten::mul_.Tensor', args: [$2, 2], out: [3]},
      {op: 'aten::sum', args: [$3], out: [4]},
      """;

  private final PointerScope scope = new PointerScope();
  private final GradScaler scaler = GradScaler.builder().enabled(false).build();
  private final StringWriter trace = new StringWriter();
  private ExportedModel model;

  @BeforeEach
  void load(@TempDir Path folder) throws IOException {
    model = HandMade.load(folder, HandMade.graph(NODES + HandMade.returning(4)));
  }

  @AfterEach
  void close() {
    model.close();
    scope.close();
  }

  private Recorder recorderOf(Module module) throws IOException {
    return new Recorder(trace, module, List.of(), scaler, 0);
  }

  private Tensor loss() {
    return model.forward(torch.ones(2, 3));
  }

  private JsonObject step(Recorder recorder, Supplier<Tensor> loss, int batches)
      throws IOException {
    try (PointerScope step = new PointerScope()) {
      model.zero_grad(true);
      for (int i = 0; i < batches; i++) {
        loss.get().backward();
      }
      recorder.record(1.0);
    }
    List<String> lines = trace.toString().lines().toList();
    return JsonParser.parseString(lines.get(lines.size() - 1)).getAsJsonObject();
  }

  @Test
  void onlyThatStepHasItsOperatorsAndTheirGradientsAndNoBitChanges() throws IOException {
    try (Recorder recorder = recorderOf(model).detail(2)) {
      JsonObject plain = step(recorder, this::loss, 2);
      JsonObject detailed = step(recorder, this::loss, 2);
      assertThat(detailed.get("gradients")).isEqualTo(plain.get("gradients"));
      assertThat(List.of(plain, step(recorder, this::loss, 2))).noneMatch(it -> it.has("detail"));
      JsonObject detail = detailed.getAsJsonObject("detail");
      assertThat(detail.getAsJsonArray("operators").asList())
          .hasSize(6)
          .first()
          .isEqualTo(
              JsonParser.parseString(
                  "{name: 'aten::linear', module: layer, line: 'net.py:7',"
                      + " arguments: [0, 1], results: [2]}"));
      JsonObject gradients = detail.getAsJsonObject("gradients");
      assertThat(gradients.keySet()).containsExactlyInAnyOrder("1", "3", "4", "7", "8");
      assertThat(gradients.getAsJsonArray("1")).hasSize(2);
    }
  }

  @Test
  void noPointerAndNoHookIsLeftEvenIfTheBackwardPassComesLater() throws IOException {
    try (Recorder recorder = recorderOf(model).detail(2).detail(3)) {
      step(recorder, this::loss, 1);
      long before = Pointer.totalCount();
      step(recorder, this::loss, 1);
      assertThat(Pointer.totalCount()).isLessThanOrEqualTo(before);
      Tensor late = loss();
      assertThat(Pointer.totalCount()).isGreaterThan(before + 5);
      recorder.close();
      model.zero_grad(true);
      late.backward();
      assertThat(model.parameters().get(0).grad().sum().item_double()).isEqualTo(36);
    }
  }

  @Test
  void aStepThatHasNoDetailSaysWhy() throws IOException {
    try (Recorder recorder = recorderOf(new Dense(1, 1)).detail(1)) {
      assertThat(step(recorder, this::loss, 1).toString()).contains("written by hand");
    }
    Path released = Path.of("../../tests/released/version-1/model.safetensors");
    try (ExportedModel old = ExportedModel.load(released);
        Recorder recorder = recorderOf(old).detail(1)) {
      assertThat(step(recorder, this::loss, 1).toString()).contains("has version 1");
    }
    try (Recorder recorder = recorderOf(model).detail(1);
        NoGradGuard guard = new NoGradGuard()) {
      assertThat(step(recorder, this::loss, 0).toString()).contains("did not run with gradients");
    }
  }
}
