package ampparity.training;

import ampparity.amp.Autocast;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Locale;
import java.util.Optional;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** These are the three ways to train. Weights and gradients are float32 in all of them. */
public enum Precision {
  /** This has no autocast. */
  FP32,
  /** This is autocast to bfloat16, whose range needs no scaler. */
  BF16,
  /** This is autocast to float16, with a scaler. */
  FP16;

  /** Returns fp16, except on MPS, where this binding is reported to give NaN gradients. */
  public static Precision defaultFor(Device device) {
    return device.is_mps() ? FP32 : FP16;
  }

  /** Returns what to pass to the scaler's {@code enabled}. */
  public boolean needsScaler() {
    return this == FP16;
  }

  /**
   * Returns a region for the forward pass.
   *
   * @throws IllegalStateException if it would run in another precision
   */
  public Autocast autocast(DeviceType device) {
    if (this == FP32) {
      return Autocast.disable(device);
    }
    Autocast region = Autocast.enable(device, this == FP16 ? ScalarType.Half : ScalarType.BFloat16);
    if (!torch.is_autocast_enabled(device)) {
      region.close();
      throw new IllegalStateException(
          this
              + " would run as FP32, since "
              + device
              + " is not available. Choose another device.");
    }
    return region;
  }

  static Precision ofTheOpenRegion(DeviceType device) {
    if (!torch.is_autocast_enabled(device)) {
      return FP32;
    }
    return torch.get_autocast_dtype(device).value == ScalarType.Half.value ? FP16 : BF16;
  }

  /** Returns what to tell the user before training in this precision there, if anything. */
  public Optional<String> warningOn(Device device) {
    String name = name().toLowerCase(Locale.ROOT);
    if (this != FP32 && device.is_mps()) {
      return Optional.of(name + " on MPS is reported to give NaN gradients. fp32 is safer.");
    }
    if (this != FP32 && device.is_cpu() && lacksInstructions(name)) {
      return Optional.of(
          "This processor has no "
              + name
              + " instructions, so large models run far slower than in fp32.");
    }
    return Optional.empty();
  }

  private static boolean lacksInstructions(String name) {
    try {
      String flags = Files.readString(Path.of("/proc/cpuinfo"));
      return !flags.contains("avx512_" + name) && !flags.contains("amx_" + name);
    } catch (IOException notLinux) {
      return false;
    }
  }
}
