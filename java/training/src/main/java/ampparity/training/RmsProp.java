package ampparity.training;

import java.util.HashSet;
import java.util.List;
import java.util.Set;
import java.util.stream.Stream;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;

/** This is Python's RMSprop. */
public final class RmsProp extends ExactOptimizer<RmsProp.Options> {
  private static final String SQUARE = "square_avg";
  private static final String MEAN = "grad_avg";
  private static final String VELOCITY = "momentum_buffer";

  /**
   * These are Python's options, but for the learning rate.
   *
   * @param alpha the decay of the mean square
   * @param eps added to the denominator
   * @param weightDecay the L2 penalty
   * @param momentum the decay of the velocity, or 0 for none
   * @param centered whether the variance stands in for the mean square
   */
  public record Options(
      double alpha, double eps, double weightDecay, double momentum, boolean centered) {
    /** Checks the ranges. */
    public Options {
      requireNotNegative("alpha", alpha);
      requireNotNegative("eps", eps);
      requireNotNegative("weightDecay", weightDecay);
      requireNotNegative("momentum", momentum);
    }

    /** Returns the defaults of {@code torch.optim.RMSprop}. */
    public static Options defaults() {
      return new Options(0.99, 1e-8, 0, 0, false);
    }

    /** Returns a copy with this changed. */
    public Options withAlpha(double alpha) {
      return new Options(alpha, eps, weightDecay, momentum, centered);
    }

    /** Returns a copy with this changed. */
    public Options withEps(double eps) {
      return new Options(alpha, eps, weightDecay, momentum, centered);
    }

    /** Returns a copy with this changed. */
    public Options withWeightDecay(double weightDecay) {
      return new Options(alpha, eps, weightDecay, momentum, centered);
    }

    /** Returns a copy with this changed. */
    public Options withMomentum(double momentum) {
      return new Options(alpha, eps, weightDecay, momentum, centered);
    }

    /** Returns a copy with this changed. */
    public Options withCentered(boolean centered) {
      return new Options(alpha, eps, weightDecay, momentum, centered);
    }
  }

  /** Makes an optimizer with one group, and Python's defaults. */
  public RmsProp(TensorVector parameters, double learningRate) {
    this(parameters, learningRate, Options.defaults());
  }

  /** Makes an optimizer with one group. */
  public RmsProp(TensorVector parameters, double learningRate, Options options) {
    addGroup(parameters, learningRate, options);
  }

  @Override
  String pythonClass() {
    return "torch.optim.RMSprop";
  }

  @Override
  PythonOptions inPython(Options options) {
    return new PythonOptions()
        .with("momentum", options.momentum())
        .with("alpha", options.alpha())
        .with("eps", options.eps())
        .with("centered", options.centered())
        .with("weight_decay", options.weightDecay())
        .withOff("capturable", "foreach", "maximize", "differentiable");
  }

  @Override
  Options fromPython(PythonOptions saved, Options present) {
    return new Options(
        saved.number("alpha"),
        saved.number("eps"),
        saved.number("weight_decay"),
        saved.number("momentum"),
        saved.flag("centered"));
  }

  @Override
  Set<String> stateNames(Options options) {
    Set<String> names = new HashSet<>(Set.of(Slot.STEP, SQUARE));
    names.addAll(options.centered() ? Set.of(MEAN) : Set.of());
    names.addAll(options.momentum() > 0 ? Set.of(VELOCITY) : Set.of());
    return names;
  }

  @Override
  void step(List<Slot> slots, double learningRate, Options options) {
    requireDense(slots);
    Operand decay = new Operand(options.alpha());
    Operand momentum = options.momentum() == 0 ? null : new Operand(options.momentum());
    Scalar weight = new Scalar(1 - options.alpha());
    Operand eps = new Operand(options.eps());
    Scalar stepSize = new Scalar(-learningRate);
    List<String> names =
        Stream.of(SQUARE, MEAN, VELOCITY).filter(stateNames(options)::contains).toList();
    for (Slot slot : slots) {
      slot.countStep();
      Block.forEach(
          slot,
          names,
          block -> {
            Tensor gradient = decayed(block.gradient(), block.parameter(), options.weightDecay());
            Tensor square = block.get(SQUARE);
            square.mul_(decay.beside(square)).addcmul_(gradient, gradient, weight);
            if (options.centered()) {
              Tensor mean = block.get(MEAN).lerp_(gradient, weight);
              square = square.addcmul(mean, mean, new Scalar(-1));
            }
            Tensor denominator = square.sqrt().add_(eps.beside(square));
            if (momentum != null) {
              Tensor velocity = block.get(VELOCITY).mul_(momentum.beside(square));
              block.parameter().add_(velocity.addcdiv_(gradient, denominator), stepSize);
            } else {
              block.parameter().addcdiv_(gradient, denominator, stepSize);
            }
          });
    }
  }
}
