package ampparity.training;

import static org.assertj.core.api.Assertions.assertThat;

import ampparity.amp.GradScaler;
import java.io.IOException;
import java.io.StringWriter;
import java.util.List;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.junit.jupiter.api.Test;

/** The test bed holds the rest of a trace to Python's. */
class RecorderTest {
  @Test
  void eachStepHasThePrecisionOfItsOwnRegions() throws IOException {
    StringWriter trace = new StringWriter();
    GradScaler scaler = GradScaler.builder().build();
    try (Recorder recorder = new Recorder(trace, new Module(), List.of(), scaler, 0)) {
      for (Precision precision : List.of(Precision.FP16, Precision.FP32, Precision.BF16)) {
        precision.autocast(DeviceType.CPU).close();
        recorder.record(1.0);
      }
    }
    assertThat(trace.toString()).containsSubsequence("\"float16\"", "\"float32\"", "\"bfloat16\"");
  }
}
