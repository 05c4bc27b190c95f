package ampparity.workloads;

import ampparity.training.Adam;
import ampparity.training.Batch;
import ampparity.training.ExactOptimizer;
import java.io.IOException;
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
 * @param data all the samples, or null if the batches are fed
 * @param batchSize how many make a batch
 * @param phases what one step consists of
 */
record Workload(Module model, Batch data, long batchSize, List<Phase> phases) {
  /** One loss, the part of the model that it trains, and the optimizer of that part. */
  record Phase(
      String name,
      Module module,
      ExactOptimizer<?> optimizer,
      Function<List<Tensor>, Tensor> loss) {
    /** Returns a phase whose batches are inputs and labels. */
    static Phase of(
        String name, Module module, ExactOptimizer<?> optimizer, Function<Batch, Tensor> loss) {
      return new Phase(
          name, module, optimizer, batch -> loss.apply(new Batch(batch.get(0), batch.get(1))));
    }
  }

  static Workload of(Settings settings, Device device) throws IOException {
    torch.manual_seed(settings.seed);
    if (settings.exported != null) {
      return UserModel.build(settings.exported);
    }
    return switch (settings.workload()) {
      case "mlp" -> Mlp.build(settings, device);
      case "transformer" -> Transformer.build(settings, device);
      case "gan" -> Gan.build(settings, device);
      case "optimizers" -> Optimizers.build(settings, device);
      default ->
          throw new IllegalArgumentException(
              "There is no such workload. Choose mlp, transformer, gan or optimizers.");
    };
  }

  static Adam adam(Module model, double learningRate, Adam.Options options, Settings settings) {
    return settings.fused
        ? Adam.fused(model.parameters(), learningRate, options)
        : new Adam(model.parameters(), learningRate, options);
  }

  /** Returns 1,000 samples of ten classes, each a noisy copy of its class's centre. */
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
