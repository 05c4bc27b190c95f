package ampparity.training;

import java.util.List;
import java.util.Locale;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;

/** Chooses where to train. */
public final class Devices {
  private Devices() {}

  /**
   * Returns the device of this name, in any letter case: cpu, cuda, cuda:N, mps, or auto for CUDA
   * where there is one and else the CPU. MPS is never chosen unasked.
   *
   * @throws IllegalArgumentException if it is unknown or not there
   */
  public static Device choose(String name) {
    String asked = name.strip().toLowerCase(Locale.ROOT);
    if (!asked.matches("auto|cpu|mps|cuda(:\\d{1,2})?")) {
      throw new IllegalArgumentException(
          "Unknown device '" + name + "'. The devices are: auto, cpu, cuda, cuda:N, mps.");
    }
    Device device =
        new Device(asked.equals("auto") ? torch.cuda_is_available() ? "cuda" : "cpu" : asked);
    if (device.is_cuda() && Math.max(device.index(), 0) >= torch.cuda_device_count()) {
      throw new IllegalArgumentException(
          "There is no " + asked + " here. It needs a GPU and the -gpu natives; or choose cpu.");
    }
    if (device.is_mps() && !torch.hasMPS()) {
      throw new IllegalArgumentException("There is no mps here. Choose cpu.");
    }
    return device;
  }

  /**
   * Checks that a batch is where the model is.
   *
   * @param weight any parameter of the model
   * @throws IllegalArgumentException naming both devices
   */
  public static void requireTogether(Tensor weight, Batch batch) {
    try (PointerScope scope = new PointerScope()) {
      for (Tensor tensor : List.of(batch.inputs(), batch.labels())) {
        if (!tensor.device().equals(weight.device())) {
          throw new IllegalArgumentException(
              "The batch is on "
                  + tensor.device().str().getString()
                  + ", but the model is on "
                  + weight.device().str().getString()
                  + ". Give the Prefetcher the model's device.");
        }
      }
    }
  }
}
