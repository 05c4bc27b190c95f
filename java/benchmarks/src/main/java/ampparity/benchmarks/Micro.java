package ampparity.benchmarks;

import ampparity.amp.Autocast;
import ampparity.amp.GradScaler;
import ampparity.training.Devices;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.Optimizer;
import org.bytedeco.pytorch.SGD;
import org.bytedeco.pytorch.SGDOptions;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;
import org.openjdk.jmh.annotations.Benchmark;
import org.openjdk.jmh.annotations.Param;
import org.openjdk.jmh.annotations.Scope;
import org.openjdk.jmh.annotations.Setup;
import org.openjdk.jmh.annotations.State;
import org.openjdk.jmh.annotations.TearDown;

/** The scaler and autocast. parity_tests/bench/micro_python.py has torch's side. */
@State(Scope.Thread)
public class Micro {
  @Param("10")
  public int tensors;

  @Param("64")
  public long size;

  @Param("cpu")
  public String device;

  @Param("true")
  public boolean guarded;

  private PointerScope scope;
  private Device where;
  private DeviceType type;
  private Tensor[] parameters;
  private Optimizer optimizer;
  private GradScaler scaler;

  @Setup
  public void setUp() {
    torch.set_num_threads(1);
    scope = new PointerScope();
    where = Devices.choose(device);
    type = where.type().intern();
    parameters = new Tensor[tensors];
    for (int i = 0; i < tensors; i++) {
      parameters[i] = torch.ones(size).to(where, ScalarType.Float).set_requires_grad(true);
      parameters[i].mutable_grad().put(torch.ones_like(parameters[i]));
    }
    optimizer = new SGD(new TensorVector(parameters), new SGDOptions(1));
    // At a scale of -1 the multiplication is real, and the values do not dwindle to subnormals.
    scaler =
        GradScaler.builder()
            .guarded(guarded)
            .initScale(-1)
            .growthInterval(Integer.MAX_VALUE)
            .build();
    scaler.scale(torch.ones(1));
  }

  @TearDown
  public void tearDown() {
    scope.close();
  }

  @Benchmark
  public void unscaleAndUpdate() {
    scaler.unscale(optimizer);
    scaler.update();
  }

  /** The blog port's way. */
  @Benchmark
  public boolean eachTensor() {
    boolean finite = true;
    try (PointerScope step = new PointerScope()) {
      for (Tensor parameter : parameters) {
        finite &= parameter.grad().isfinite().all().item_bool();
        parameter.grad().mul_(new Scalar(-1.0));
      }
    }
    return finite;
  }

  /** The floor: one pass over the same bytes. */
  @Benchmark
  public void multiply() {
    try (PointerScope step = new PointerScope()) {
      Scalar factor = new Scalar(-1.0);
      for (Tensor parameter : parameters) {
        parameter.grad().mul_(factor);
      }
      if (where.is_cuda()) {
        torch.cuda_synchronize();
      }
    }
  }

  @Benchmark
  public void autocast() {
    Autocast.enable(type, ScalarType.Half).close();
  }
}
