package ampparity.workloads;

import ampparity.training.Adam;
import ampparity.training.Batch;
import ampparity.training.ExactOptimizer;
import java.util.List;
import java.util.function.Function;
import java.util.stream.LongStream;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.ScalarTypeOptional;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorOptions;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * A model with its data, as in python_ref/workloads/workload.py.
 *
 * @param model all the weights, under Python's names
 * @param data all the samples
 * @param batchSize how many make a batch
 * @param phases what one step consists of
 */
record Workload(Module model, Batch data, long batchSize, List<Phase> phases) {
  /** One loss, and the optimizer that follows it. */
  record Phase(String name, ExactOptimizer<?> optimizer, Function<Batch, Tensor> loss) {}

  enum Name {
    MLP,
    TRANSFORMER,
    GAN,
    OPTIMIZERS
  }

  static Workload of(Settings settings, Device device) {
    torch.manual_seed(settings.seed);
    return switch (settings.workload) {
      case MLP -> Mlp.build(settings, device);
      case TRANSFORMER -> Transformer.build(settings, device);
      case GAN -> Gan.build(settings, device);
      case OPTIMIZERS -> Optimizers.build(settings, device);
    };
  }

  static Adam adam(Module model, double learningRate, Adam.Options options, Settings settings) {
    return settings.fused
        ? Adam.fused(model.parameters(), learningRate, options)
        : new Adam(model.parameters(), learningRate, options);
  }

  /** 1,000 samples of ten classes, each a noisy copy of its class's centre. */
  static Batch clusters(long... shape) {
    Tensor labels =
        torch.randint(
            10,
            new long[] {1000},
            new TensorOptions().dtype(new ScalarTypeOptional(ScalarType.Long)));
    Tensor centres =
        torch
            .randn(LongStream.concat(LongStream.of(10), LongStream.of(shape)).toArray())
            .index_select(0, labels);
    return new Batch(torch.randn_like(centres).add(centres, new Scalar(0.25)), labels);
  }
}
