package ampparity.training;

import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.function.BiConsumer;
import java.util.function.Function;
import java.util.function.UnaryOperator;
import java.util.stream.Collectors;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * These are Python's Adam and AdamW. libtorch's C++ ones update the mean in another way, and drift.
 */
public final class Adam extends ExactOptimizer<Adam.Options> {
  private static final String MEAN = "exp_avg";
  private static final String SQUARE = "exp_avg_sq";
  private static final String PEAK = "max_exp_avg_sq";

  private final boolean fused;

  /**
   * These are Python's options, but for the learning rate.
   *
   * @param beta1 the decay of the mean
   * @param beta2 the decay of the mean square
   * @param eps added to the denominator
   * @param weightDecay the L2 penalty, or the decay if decoupled
   * @param decoupled true for AdamW
   * @param amsgrad whether the largest mean square so far is used
   * @param beta1Dtype the dtype if Python has beta1 as a tensor, and null if as a number
   * @param beta2Dtype the same for beta2
   */
  public record Options(
      double beta1,
      double beta2,
      double eps,
      double weightDecay,
      boolean decoupled,
      boolean amsgrad,
      ScalarType beta1Dtype,
      ScalarType beta2Dtype) {
    /** Checks the ranges. Those of the betas are checked when a group is added or stepped. */
    public Options {
      requireNotNegative("eps", eps);
      requireNotNegative("weightDecay", weightDecay);
      beta1Dtype = Beta.checked(beta1Dtype);
      beta2Dtype = Beta.checked(beta2Dtype);
    }

    /** Makes options with betas that are numbers. */
    public Options(
        double beta1,
        double beta2,
        double eps,
        double weightDecay,
        boolean decoupled,
        boolean amsgrad) {
      this(beta1, beta2, eps, weightDecay, decoupled, amsgrad, null, null);
    }

    /** Returns the defaults of {@code torch.optim.Adam}. */
    public static Options adam() {
      return new Options(0.9, 0.999, 1e-8, 0, false, false);
    }

    /** Returns the defaults of {@code torch.optim.AdamW}. */
    public static Options adamW() {
      return new Options(0.9, 0.999, 1e-8, 0.01, true, false);
    }

    /** Returns a copy with this changed. */
    public Options withBetas(double beta1, double beta2) {
      return new Options(beta1, beta2, eps, weightDecay, decoupled, amsgrad);
    }

    /**
     * Returns a copy with betas that are tensors of one element, which give other bits than
     * numbers.
     */
    public Options withBetas(Tensor beta1, Tensor beta2) {
      return with(Beta.of(beta1), Beta.of(beta2));
    }

    /** Returns a copy with this changed. */
    public Options withEps(double eps) {
      return new Options(
          beta1, beta2, eps, weightDecay, decoupled, amsgrad, beta1Dtype, beta2Dtype);
    }

    /** Returns a copy with this changed. */
    public Options withWeightDecay(double weightDecay) {
      return new Options(
          beta1, beta2, eps, weightDecay, decoupled, amsgrad, beta1Dtype, beta2Dtype);
    }

    /** Returns a copy with this changed. */
    public Options withAmsgrad(boolean amsgrad) {
      return new Options(
          beta1, beta2, eps, weightDecay, decoupled, amsgrad, beta1Dtype, beta2Dtype);
    }

    private Options with(Beta first, Beta second) {
      return new Options(
          first.value(),
          second.value(),
          eps,
          weightDecay,
          decoupled,
          amsgrad,
          first.dtype(),
          second.dtype());
    }

    private Beta first() {
      return new Beta(beta1, beta1Dtype);
    }

    private Beta second() {
      return new Beta(beta2, beta2Dtype);
    }
  }

  /** Makes an optimizer with one group, and Python's defaults. */
  public Adam(TensorVector parameters, double learningRate) {
    this(parameters, learningRate, Options.adam());
  }

  /** Makes an optimizer with one group. */
  public Adam(TensorVector parameters, double learningRate, Options options) {
    this(parameters, learningRate, options, false);
  }

  private Adam(TensorVector parameters, double learningRate, Options options, boolean fused) {
    this.fused = fused;
    addGroup(parameters, learningRate, options);
  }

  /**
   * This is Python's {@code fused=True}: several times quicker, and with other bits than unfused.
   */
  public static Adam fused(TensorVector parameters, double learningRate, Options options) {
    return new Adam(parameters, learningRate, options, true);
  }

  @Override
  public boolean isFused() {
    return fused;
  }

  @Override
  public void stepScaled(Float scale, boolean overflow) {
    if (!fused) {
      throw new UnsupportedOperationException("This optimizer is not fused. Use Adam.fused.");
    }
    forEachGroup((slots, rate, options) -> stepFused(slots, rate, options, scale, overflow));
    if (!overflow) {
      noteStep();
    }
  }

  @Override
  String pythonClass() {
    boolean isDecoupled = groups().stream().allMatch(group -> group.options.decoupled());
    return isDecoupled ? "torch.optim.AdamW" : "torch.optim.Adam";
  }

  @Override
  PythonOptions inPython(Options options) {
    return new PythonOptions()
        .withBetas(options.first(), options.second())
        .with("eps", options.eps())
        .with("weight_decay", options.weightDecay())
        .with("amsgrad", options.amsgrad())
        .withOff("maximize", "foreach", "capturable", "differentiable")
        .with("fused", fused)
        .with("decoupled_weight_decay", options.decoupled());
  }

  @Override
  Options fromPython(PythonOptions saved, Options present) {
    saved.requireFlag("decoupled_weight_decay", present.decoupled());
    return present
        .with(saved.beta(0), saved.beta(1))
        .withEps(saved.number("eps"))
        .withWeightDecay(saved.number("weight_decay"))
        .withAmsgrad(saved.flag("amsgrad"));
  }

  @Override
  void requireUsable(Options options) {
    if (!(0 <= options.beta1()
        && options.beta1() < 1
        && 0 <= options.beta2()
        && options.beta2() < 1)) {
      throw new IllegalArgumentException("The betas must be 0 or more, and below 1.");
    }
  }

  @Override
  Set<String> stateNames(Options options) {
    return options.amsgrad()
        ? Set.of(Slot.STEP, MEAN, SQUARE, PEAK)
        : Set.of(Slot.STEP, MEAN, SQUARE);
  }

  @Override
  void step(List<Slot> slots, double learningRate, Options options) {
    if (fused) {
      stepFused(slots, learningRate, options, null, false);
      return;
    }
    requireDense(slots);
    BiConsumer<Tensor, Tensor> moveMean = options.first().movingTheMean();
    BiConsumer<Tensor, Tensor> moveSquare = options.second().movingTheSquare();
    Operand eps = new Operand(options.eps());
    Operand decay =
        options.decoupled() && options.weightDecay() != 0
            ? new Operand(1 - learningRate * options.weightDecay())
            : null;
    Scalar floor = floorOfSquares(options);
    List<String> names = options.amsgrad() ? List.of(MEAN, SQUARE, PEAK) : List.of(MEAN, SQUARE);
    Map<Float, Correction> corrections = new HashMap<>();
    for (Slot slot : slots) {
      Correction correction =
          corrections.computeIfAbsent(
              slot.countStep(), step -> Correction.at(step, learningRate, options));
      boolean isFloored = floor != null && gainsByAFloor(slot.parameter);
      Block.forEach(
          slot,
          names,
          block -> {
            Tensor parameter = block.parameter();
            if (decay != null) {
              parameter.mul_(decay.beside(parameter));
            }
            Tensor gradient =
                decayed(
                    block.gradient(), parameter, options.decoupled() ? 0 : options.weightDecay());
            Tensor mean = block.get(MEAN);
            Tensor square = block.get(SQUARE);
            moveMean.accept(mean, gradient);
            moveSquare.accept(square, gradient);
            if (options.amsgrad()) {
              square = block.get(PEAK).copy_(torch.maximum(block.get(PEAK), square));
            }
            Tensor root =
                correction
                    .ofRoot()
                    .apply(isFloored ? square.clamp_min(floor).sqrt_() : square.sqrt());
            parameter.addcdiv_(mean, root.add_(eps.beside(root)), correction.stepSize());
          });
    }
  }

  /**
   * MKL takes several times as long over the root of 0 or of a subnormal number, and an embedding
   * has 0 for each word that has not come yet. The root of the smallest normal number may stand in
   * for those if it vanishes beside eps, even after the largest correction. If not, this is null.
   */
  private static Scalar floorOfSquares(Options options) {
    double largestRoot = Math.sqrt(Float.MIN_NORMAL / (1 - options.beta2()));
    boolean vanishes =
        options.beta2Dtype() == null && largestRoot < Math.ulp((float) options.eps()) / 4;
    return vanishes ? new Scalar(Float.MIN_NORMAL) : null;
  }

  private static boolean gainsByAFloor(Tensor parameter) {
    return parameter.numel() >= Block.WIDTH
        && parameter.is_cpu()
        && parameter.scalar_type().value == ScalarType.Float.value;
  }

  private record Correction(Scalar stepSize, UnaryOperator<Tensor> ofRoot) {
    static Correction at(double step, double learningRate, Options options) {
      return new Correction(
          new Scalar(-options.first().stepSize(learningRate, step)),
          options.second().correctingTheRoot(step));
    }
  }

  private void stepFused(
      List<Slot> slots, double learningRate, Options options, Float scale, boolean overflow) {
    requireDense(slots);
    for (List<Slot> alike : slots.stream().collect(Collectors.groupingBy(Adam::kindOf)).values()) {
      Device device = alike.get(0).parameter.device();
      IValue steps = listOf(alike, slot -> slot.steps(true));
      if (!overflow) {
        Unbound.call("aten::_foreach_add_", "Scalar", steps, new IValue(1L));
      }
      Unbound.call(
          options.decoupled() ? "aten::_fused_adamw_" : "aten::_fused_adam_",
          "",
          listOf(alike, slot -> slot.parameter),
          listOf(alike, slot -> slot.parameter.grad()),
          listOf(alike, slot -> slot.get(MEAN)),
          listOf(alike, slot -> slot.get(SQUARE)),
          listOf(options.amsgrad() ? alike : List.of(), slot -> slot.get(PEAK)),
          steps,
          new IValue(learningRate),
          new IValue(options.beta1()),
          new IValue(options.beta2()),
          new IValue(options.weightDecay()),
          new IValue(options.eps()),
          new IValue(options.amsgrad()),
          new IValue(false), // maximize
          scale == null ? new IValue() : float32(scale, device),
          float32(overflow ? 1 : 0, device));
    }
  }

  private static IValue float32(float value, Device device) {
    return new IValue(Operand.scalar(value, ScalarType.Float).to(device, ScalarType.Float));
  }

  /** The kernel takes one device and dtype at a time. */
  private static List<Byte> kindOf(Slot slot) {
    return List.of(slot.parameter.device().index(), slot.parameter.scalar_type().value);
  }

  private static IValue listOf(List<Slot> slots, Function<Slot, Tensor> part) {
    return Unbound.list(slots.stream().map(part).toList());
  }
}
