package ampparity.bridge;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.Callable;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** Finds out which of the protocol's features a port has. */
final class Offers {
  /** These come with any scaler, since the driver owns the tensors. */
  private static final List<String> WITH_A_SCALER =
      List.of(
          "scaler",
          "scale-output",
          "parameters",
          "optimizers",
          "set-gradient",
          "float16",
          "bfloat16",
          "float64",
          "strided",
          "sparse",
          "sparse-rows",
          "steps",
          "scalers",
          "aliases",
          "unread",
          "sums");

  private Offers() {}

  static List<String> of(AmpPort port) {
    List<String> offers = new ArrayList<>(List.of("repeat", "surroundings", "memory"));
    AmpPort.Scaler scaler = port.newScaler(new AmpPort.Settings(4, 2, 0.5, 2000, true));
    if (scaler != null) {
      offers.addAll(WITH_A_SCALER);
      addIfWritten(offers, "unscale", scaler, "unscale");
      addIfWritten(offers, "fused", scaler, "stepFused");
      addIfWritten(offers, "manual-update", scaler, "update");
      addIfWritten(offers, "state", scaler, "state|load");
      addIfWritten(offers, "setters", scaler, "[gs]et(Growth|Backoff).*");
      if (isOffered(() -> port.newScaler(new AmpPort.Settings(4, 2, 0.5, 2000, false)))) {
        offers.add("disabled");
      }
      if (isOffered(port::newScaler)) {
        offers.add("defaults");
      }
    }
    if (hasRegions(port, DeviceType.CPU)) {
      offers.addAll(List.of("autocast", "probes", "threads", "operators", "wrapped-calls"));
      if (hasRegions(port, DeviceType.CUDA)) {
        offers.add("cuda-regions");
      }
      if (scaler != null) {
        offers.add("model");
      }
    }
    return offers;
  }

  private static void addIfWritten(
      List<String> offers, String feature, AmpPort.Scaler scaler, String methodNames) {
    if (Arrays.stream(scaler.getClass().getMethods())
        .filter(method -> method.getName().matches(methodNames))
        .noneMatch(method -> method.getDeclaringClass() == AmpPort.Scaler.class)) {
      offers.add(feature);
    }
  }

  private static boolean hasRegions(AmpPort port, DeviceType device) {
    return isOffered(
        () -> {
          try (AutoCloseable region = port.autocast(device, ScalarType.BFloat16, true, null)) {
            return region;
          }
        });
  }

  /** Only null means "not offered". A call that throws is a fault, which the cases will show. */
  private static boolean isOffered(Callable<Object> attempt) {
    try {
      return attempt.call() != null;
    } catch (Exception | AssertionError fault) {
      return true;
    }
  }
}
