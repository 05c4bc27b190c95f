package ampparity.amp;

import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Optimizer;
import org.bytedeco.pytorch.OptimizerParamGroupVector;
import org.bytedeco.pytorch.TensorVector;

/** This is either kind of optimizer, as the scaler needs it. */
sealed interface Target {
  /** Returns the object that the user holds. */
  Object optimizer();

  /** Tells whether the other object stands for the same optimizer. */
  boolean is(Object other);

  /** Returns the parameters of each group. They are borrowed from the optimizer. */
  List<TensorVector> groups();

  void step();

  /** This is one of libtorch's. */
  record Stock(Optimizer optimizer) implements Target {
    public Stock {
      if (Objects.requireNonNull(optimizer, "optimizer").isNull()) {
        throw new IllegalStateException(
            "This optimizer is closed. Create it outside the PointerScope of a step.");
      }
    }

    /**
     * Proxies of one optimizer share an address. It is read anew each time, since a closed
     * optimizer's becomes 0 and the next one usually gets the old value.
     */
    @Override
    public boolean is(Object other) {
      return other instanceof Optimizer proxy && proxy.address() == optimizer.address();
    }

    /** {@code Optimizer.parameters()} would cover only the first group. */
    @Override
    public List<TensorVector> groups() {
      OptimizerParamGroupVector groups = optimizer.param_groups();
      List<TensorVector> parameters = new ArrayList<>();
      for (long i = 0, count = groups.size(); i < count; i++) {
        parameters.add(groups.get(i).params());
      }
      return parameters;
    }

    @Override
    public void step() {
      try (PointerScope scope = new PointerScope()) {
        optimizer.step();
      }
    }
  }

  /** This is one written in Java. */
  record Custom(JavaOptimizer optimizer) implements Target {
    public Custom {
      Objects.requireNonNull(optimizer, "optimizer");
    }

    @Override
    public boolean is(Object other) {
      return other == optimizer;
    }

    @Override
    public List<TensorVector> groups() {
      return List.of(optimizer.parameters());
    }

    @Override
    public void step() {
      optimizer.step();
    }
  }
}
