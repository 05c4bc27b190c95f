package ampparity.training;

import java.util.List;
import java.util.Set;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;

/** This is Python's SGD. */
public final class Sgd extends ExactOptimizer<Sgd.Options> {
  private static final String VELOCITY = "momentum_buffer";

  /**
   * These are Python's options, but for the learning rate.
   *
   * @param momentum the decay of the velocity, or 0 for none
   * @param dampening the share of a gradient that the velocity does not get
   * @param weightDecay the L2 penalty
   * @param nesterov whether the step looks ahead
   */
  public record Options(double momentum, double dampening, double weightDecay, boolean nesterov) {
    /** Checks the ranges. */
    public Options {
      requireNotNegative("momentum", momentum);
      requireNotNegative("weightDecay", weightDecay);
      if (nesterov && (momentum == 0 || dampening != 0)) {
        throw new IllegalArgumentException("nesterov needs a momentum first, and no dampening.");
      }
    }

    /** Returns the defaults of {@code torch.optim.SGD}. */
    public static Options defaults() {
      return new Options(0, 0, 0, false);
    }

    /** Returns a copy with this changed. */
    public Options withMomentum(double momentum) {
      return new Options(momentum, dampening, weightDecay, nesterov);
    }

    /** Returns a copy with this changed. */
    public Options withDampening(double dampening) {
      return new Options(momentum, dampening, weightDecay, nesterov);
    }

    /** Returns a copy with this changed. */
    public Options withWeightDecay(double weightDecay) {
      return new Options(momentum, dampening, weightDecay, nesterov);
    }

    /** Returns a copy with this changed. */
    public Options withNesterov(boolean nesterov) {
      return new Options(momentum, dampening, weightDecay, nesterov);
    }
  }

  /** Makes an optimizer with one group, and Python's defaults. */
  public Sgd(TensorVector parameters, double learningRate) {
    this(parameters, learningRate, Options.defaults());
  }

  /** Makes an optimizer with one group. */
  public Sgd(TensorVector parameters, double learningRate, Options options) {
    addGroup(parameters, learningRate, options);
  }

  @Override
  String pythonClass() {
    return "torch.optim.SGD";
  }

  @Override
  PythonOptions inPython(Options options) {
    return new PythonOptions()
        .with("momentum", options.momentum())
        .with("dampening", options.dampening())
        .with("weight_decay", options.weightDecay())
        .with("nesterov", options.nesterov())
        .withOff("maximize", "foreach", "differentiable", "fused");
  }

  @Override
  Options fromPython(PythonOptions saved, Options present) {
    return new Options(
        saved.number("momentum"),
        saved.number("dampening"),
        saved.number("weight_decay"),
        saved.flag("nesterov"));
  }

  @Override
  Set<String> stateNames(Options options) {
    return options.momentum() == 0 ? Set.of() : Set.of(VELOCITY);
  }

  @Override
  void step(List<Slot> slots, double learningRate, Options options) {
    Scalar momentum = new Scalar(options.momentum());
    Operand decay = options.momentum() == 0 ? null : new Operand(options.momentum());
    Scalar share = new Scalar(1 - options.dampening());
    Scalar stepSize = new Scalar(-learningRate);
    for (Slot slot : slots) {
      try (PointerScope scope = new PointerScope()) {
        Tensor direction = decayed(slot.parameter.grad(), slot.parameter, options.weightDecay());
        if (decay != null) {
          Tensor velocity =
              slot.state().containsKey(VELOCITY)
                  ? slot.get(VELOCITY).mul_(decay.beside(slot.parameter)).add_(direction, share)
                  : slot.put(VELOCITY, direction.clone());
          direction = options.nesterov() ? direction.add(velocity, momentum) : velocity;
        }
        slot.parameter.add_(direction, stepSize);
      }
    }
  }
}
